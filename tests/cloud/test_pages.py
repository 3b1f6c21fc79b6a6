from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[2] / "docs" / "reference"
PAGES = [page for page in sorted(DOCS.glob("cloud*.md")) if b"```python" in page.read_bytes()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, run_page, proxy, s3):
    """The pages use the bucket `s3://my-bucket`, which starts empty."""
    s3.mkdir("my-bucket")
    try:
        run_page(page)  # Raises if the page, or one of its asserts, does.
    finally:
        s3.rm("my-bucket", recursive=True)
