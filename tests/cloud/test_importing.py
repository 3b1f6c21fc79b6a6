"""Import from a bucket into a bucket."""

import gzip

import pytest

import granular
from granular.importing.formats import textfiles
from granular.importing.journal import unfinished
from granular.tools import import_data


def test_an_import_between_buckets_goes_on(bucket, s3, monkeypatch):
    monkeypatch.setattr(textfiles, "BLOCK", 20)
    for part in range(2):
        text = "n\n" + "".join(f"{n}\n" for n in range(20 * part, 20 * part + 20))
        s3.pipe(f"{bucket}/in/{part}.csv.gz", gzip.compress(text.encode()))
    source, out = f"{bucket}/in", f"{bucket}/out"

    def interrupt(done, total):
        if total and done >= 15:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        import_data(source, out, shardlen=12, progress=interrupt)
    assert unfinished(out) == 40
    assert 0 < import_data(source, out, shardlen=12).written < 40
    assert import_data(source, out, shardlen=12).written == 0
    assert granular.open(out)[:] == {"n": list(range(40))}
    assert not [name for name in s3.find(out) if name.endswith(".lock")]
    s3.pipe(f"{bucket}/in/1.csv.gz", gzip.compress(b"n\n1\n"))
    with pytest.raises(FileExistsError, match="before they changed"):
        import_data(source, out, shardlen=12)
