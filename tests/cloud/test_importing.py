"""Import from a bucket into a bucket."""

import gzip

import numpy as np
import pytest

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
