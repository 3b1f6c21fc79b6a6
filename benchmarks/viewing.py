"""How soon the viewer answers a query on a million rows: its first results, and its last.

Each query gets a new viewer, so nothing is cached but the files. A time runs from the page's first
request to the arrival of the cells of all its rows, and leaves out the browser's drawing.
"""

import json
import statistics
import tempfile
import time
import urllib.parse
import urllib.request

import numpy as np
from timing import figure

import granular
import granular.tools

ROWS = 1_000_000
SPEC = {"label": "int", "score": "float", "text": "utf8"}
QUERIES = {
    "one class": "is.label=3",
    "a narrow range": "min.score=0.5&max.score=0.5001",
    "a common word": "search=w17",
    "a word that only the last row has": "search=Needle",
    "a sort by a number": "sort=score&order=descending",
    "a sort by text": "sort=text",
    "a sort by length": "sort=text&by=length",
}
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def write(folder):
    rng, words = np.random.default_rng(0), [f"w{n}" for n in range(5000)]
    prose = " ".join(words[n] for n in rng.integers(5000, size=ROWS))
    spans = zip(rng.integers(4 * ROWS, size=ROWS), rng.integers(20, 180, ROWS), strict=True)
    texts = [prose[start : start + length] for start, length in spans]
    texts[-1] += " needle"
    with granular.DatasetWriter(folder, SPEC) as writer:
        writer.append_batch(
            {"label": rng.integers(10, size=ROWS), "score": rng.random(ROWS), "text": texts}
        )


def run(folder, query):
    """Return the seconds until the first results can be shown, and until the scan has ended."""
    with granular.tools.view(folder) as viewer:

        def get(route, **values):
            with OPENER.open(f"{viewer.url}{route}?{urllib.parse.urlencode(values)}") as reply:
                return json.load(reply)

        start, first = time.perf_counter(), None
        while True:
            found = get("matches", query=query, count=20)
            if found["rows"] and first is None:
                for key in range(len(SPEC)):
                    get("cells", key=key, rows=",".join(map(str, found["rows"])))
                first = time.perf_counter() - start
            if found["scanned"] == ROWS:
                return first, time.perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
        for name, query in QUERIES.items():
            used = time.process_time()
            firsts, lasts = zip(*(run(folder, query) for _ in range(3)), strict=True)
            used = (time.process_time() - used) / 3
            figure(f"Viewer, {name}: first results", statistics.median(firsts), "s", at_most=1)
            figure(f"Viewer, {name}: whole scan", statistics.median(lasts), "s")
            figure(f"Viewer, {name}: CPU time", used, "s")


if __name__ == "__main__":
    main()
