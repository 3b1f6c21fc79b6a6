"""LibriSpeech, as its archives unpack."""

import io

import numpy as np
import pytest

import granular
from granular.tools import import_data

soundfile = pytest.importorskip("soundfile")
pytest.importorskip("granular_codecs")

SPEAKERS = b"""; Some pipe(|) separated metadata about all LibriVox readers.
;
;ID  |SEX| SUBSET           |MINUTES| NAME
60   | M | train-clean-100  | 20.18 | |A|Name
84   | F | dev-clean        | 8.02  | Ann
"""
CHAPTER = "dev-clean/84/121/84-121"


@pytest.fixture
def files():
    soundfile.write(file := io.BytesIO(), np.zeros(160), 16000, format="FLAC")
    names = f"{CHAPTER}-0000", f"{CHAPTER}-0001", "train-clean-100/60/7/60-7-0000"
    return {f"{name}.flac": file.getvalue() for name in names} | {
        f"{CHAPTER}.trans.txt": b"84-121-0001 IT'S TWO\n84-121-0000 ONE\n",
        "train-clean-100/60/7/60-7.trans.txt": b"\xef\xbb\xbf60-7-0000 NA\r\n\r\n",
        "SPEAKERS.TXT": SPEAKERS,
        "BOOKS.TXT": b"11 | A Title\nin two lines | An Author\n",
        **dict.fromkeys(["README.TXT", "LICENSE.TXT"], b"About."),
    }


def test_recordings_have_their_transcripts(load, make, files, tmp_path):
    found = import_data(make(tmp_path / "LibriSpeech", files), tmp_path / "out")
    reader = granular.open(tmp_path / "out")
    with granular.Loader(reader, 3) as loader:
        batch = next(loader)
    assert (found.format, found.skipped_count) == ("librispeech", 2)
    assert batch["text"] == ["ONE", "IT'S TWO", "NA"] and batch["id"][2] == "60-7-0000"
    assert batch["split"] == ["dev-clean", "dev-clean", "train-clean-100"]
    assert batch["speaker_id"].tolist() == [84, 84, 60] and batch["chapter_id"][2] == 7
    assert batch["audio"]["samples"].shape[:2] == (3, 160)
    with granular.Loader(reader, 3, ragged=["audio/samples"]) as loader:
        assert next(loader)["audio"]["samples"].shapes[:, 0].tolist() == [160] * 3
    assert reader.attrs["speakers"]["60"]["name"] == "|A|Name"
    assert reader.attrs["books"] == files["BOOKS.TXT"].decode()
    assert load(tmp_path / "LibriSpeech" / "dev-clean")[1][:]["split"] == ["dev-clean"] * 2


@pytest.mark.parametrize(
    ("text", "message", "kept"),
    [
        (b"84-121-0000 A", "0001.flac: it has no transcripts", ["A", "NA"]),
        (b"84-121-0000 A\n84-121-0001 B\n84-121-0001 C", "2 transcripts", ["A", "NA"]),
        (b"84-121-0000 A\n84-121-0001 B\n../x C", "line 3: .* no recording", ["A", "B", "NA"]),
    ],
)
def test_a_recording_and_its_transcript_need_each_other(
    load, make, files, tmp_path, text, message, kept
):
    source = make(tmp_path / "in", files | {f"{CHAPTER}.trans.txt": text})
    with pytest.raises(ValueError, match=f"{message}.*--skip-broken"):
        load(source)
    assert load(source, skip_broken=True)[1][:]["text"] == kept


def test_the_archive_is_no_webdataset(load, pack, files, tmp_path):
    with pytest.raises(ValueError, match="Unpack it"):
        load(pack(tmp_path / "dev-clean.tar", sorted(files.items())))


def test_another_subset_can_be_appended(make, files, tmp_path):
    first = {name: content for name, content in files.items() if not name.startswith("train")}
    import_data(make(tmp_path / "in", first), tmp_path / "out")
    import_data(make(tmp_path / "in", files), tmp_path / "out", append=True)
    assert granular.open(tmp_path / "out")[:]["text"] == ["ONE", "IT'S TWO", "NA"]
