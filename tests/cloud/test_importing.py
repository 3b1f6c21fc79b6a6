"""Import from a bucket into a bucket."""

import gzip
import io
import json
import subprocess
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import granular
from granular.importing.formats import _text_files
from granular.tools import import_data


def test_an_import_between_buckets_goes_on(bucket, s3, monkeypatch):
    monkeypatch.setattr(_text_files, "BLOCK", 20)
    for part in range(2):
        text = "n\n" + "".join(f"{n}\n" for n in range(20 * part, 20 * part + 20))
        s3.pipe(f"{bucket}/in/{part}.csv.gz", gzip.compress(text.encode()))
    source, out = f"{bucket}/in", f"{bucket}/out"

    def interrupt(done, total):
        if total and done >= 15:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        import_data(source, out, shardlen=12, progress=interrupt)
    with pytest.raises(granular.UnfinishedError, match="should reach 40"):
        granular.open(out)
    assert 0 < import_data(source, out, shardlen=12).written < 40
    assert import_data(source, out, shardlen=12).written == 0
    assert granular.open(out)[:] == {"n": list(range(40))}
    assert not [name for name in s3.find(out) if name.endswith(".lock")]
    s3.pipe(f"{bucket}/in/1.csv.gz", gzip.compress(b"n\n1\n"))
    with pytest.raises(FileExistsError, match="before they changed"):
        import_data(source, out, shardlen=12)


def test_a_folder_in_a_bucket_has_its_captions_and_metadata(bucket, s3):
    image = granular.encoders["png"](np.zeros((1, 1), np.uint8))
    files = {"x/a.png": image, "x/a.txt": b"A dot.", "metadata.csv": b"file_name,n\nx/a.png,1"}
    for name, content in files.items():
        s3.pipe(f"{bucket}/in/{name}", content)
    import_data(f"{bucket}/in", f"{bucket}/out")
    found = granular.open(f"{bucket}/out")[0, ("path", "text", "n")]
    assert found == {"path": "x/a.png", "text": "A dot.", "n": 1}


def test_corpora_in_a_bucket_import_as_on_a_disk(bucket, s3, tmp_path):
    def parquet(**columns):
        pq.write_table(pa.table(columns), file := io.BytesIO())
        return file.getvalue()

    sound = granular.encoders["flac"]({"samples": np.zeros(80, np.int16), "rate": 8000})
    frames = np.random.default_rng(0).integers(0, 256, (1, 16, 16, 3), np.uint8)
    info = {"codebase_version": "v3.0", "fps": 20, "features": {"top": {"dtype": "video"}}}
    place = {"chunk_index": 0, "file_index": 0, "from_timestamp": 0.0, "to_timestamp": 0.05}
    coco = {"images": [{"id": 1, "file_name": "a.png"}]}
    coco["annotations"] = [{"image_id": 1, "bbox": [1, 2, 3, 4]}]
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"), io.BytesIO())
    corpora = {
        "librispeech": {"dev/1/2/1-2-0.flac": sound, "dev/1/2/1-2.trans.txt": b"1-2-0 HI"},
        "coco": {
            "val/a.png": granular.encoders["png"](frames[0]),
            "annotations/instances_val.json": json.dumps(coco).encode(),
        },
        "lerobot": {
            "meta/info.json": json.dumps(info | {"video_path": "{video_key}.mp4"}).encode(),
            "meta/episodes/0.parquet": parquet(
                episode_index=[0], length=[1], **{f"videos/top/{k}": [v] for k, v in place.items()}
            ),
            "data/0.parquet": parquet(episode_index=[0], action=[0.5]),
            "top.mp4": granular.encoders["mp4"](frames),
        },
        "webdataset": {"a.tar.zst": zstandard.compress(tar.getvalue())},
    }
    for format, files in corpora.items():
        for name, content in files.items():
            s3.pipe(f"{bucket}/{format}/{name}", content)
            (tmp_path / format / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / format / name).write_bytes(content)
        found = import_data(f"{bucket}/{format}", tmp_path / f"{format}-a", workers=1)
        import_data(tmp_path / format, tmp_path / f"{format}-b", workers=0)
        remote, local = (granular.open(tmp_path / f"{format}-{end}") for end in "ab")
        assert (found.format, len(remote), remote.id) == (format, 1, local.id)


def test_an_append_in_a_bucket_goes_on_after_a_kill(bucket, s3):
    def add(name, numbers):
        s3.pipe(f"{bucket}/in/{name}.jsonl", b"".join(b'{"n": %d}\n' % n for n in numbers))

    script = (
        "import os, sys, granular\n"
        "def kill(done, total): total and done > 3 and os.kill(os.getpid(), 9)\n"
        "granular.tools.import_data(*sys.argv[1:], append=True, workers=0, progress=kill)"
    )
    places = f"{bucket}/in", f"{bucket}/out"
    add("a", range(3))
    import_data(*places, shardlen=2, workers=0)
    granular.tools.add_columns(places[1], lambda batch: {"m": batch["n"]}, spec={"m": "int?"})
    add("b", range(3, 8)), add("c", range(8, 10))
    assert subprocess.run([sys.executable, "-c", script, *places], check=False).returncode == -9
    add("d", [10])
    import_data(*places, append=True, workers=0)
    assert granular.open(places[1])[:] == {"m": [0, 1, 2] + [None] * 8, "n": list(range(11))}


def test_a_copy_in_a_bucket_is_not_appended_to_its_original(bucket, s3, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"n": 1}\n')
    import_data(tmp_path / "a.jsonl", tmp_path / "out")
    s3.pipe(f"{bucket}/in/a.jsonl", b'{"n": 1}\n')
    with pytest.raises(ValueError, match="may be a copy"):
        import_data(f"{bucket}/in", tmp_path / "out", append=True)
