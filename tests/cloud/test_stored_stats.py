import numpy as np
import pytest

import granular
from granular import sources, tools

pytestmark = pytest.mark.usefixtures("short_pauses", "spools")


@pytest.mark.parametrize("options", [{}, {"shardlen": 4}], ids=["plain", "sharded"])
def test_statistics_are_stored_in_a_bucket(bucket, options):
    url, rows = f"{bucket}/d", [{"x": np.full((3, 2), number)} for number in range(9)]
    tools.save(rows, url, **options)
    reader = granular.open(url)
    found = tools.stats(sources.Subset(reader, range(5)), "x")
    again = granular.open(url)
    assert found["x"]["mean"] == [2, 2] and again.attrs["key_stats"] == found
    assert again.versions() == reader.versions()
