"""From URLs to paths."""

import pytest

from bagfile import BagReader, BagWriter, as_path


def test_other_protocols_go_through_fsspec():
    with BagWriter("memory://folder/x.bag") as writer:
        writer.append(b"one")
    assert BagReader("memory://folder/x.bag")[:] == [b"one"]
    assert "dummy" not in str(as_path("ftp://me:dummy@127.0.0.1:1/x"))


@pytest.mark.parametrize(
    "url",
    ["s3://id:dummy/dummy@b/x", "s3://b/x?Signature=dummy", "http://me:dummy/x@127.0.0.1", "s3://"],
)
def test_a_malformed_url_is_not_quoted(url):
    with pytest.raises(ValueError, match="Expected a URL like") as caught:
        as_path(url)
    assert "dummy" not in str(caught.value)
