import http.client
import json

import numpy as np

import granular
import granular.tools


def test_the_viewer_reads_a_dataset_in_a_bucket(tmp_path, bucket, s3, proxy):
    with granular.DatasetWriter(tmp_path / "data", {"blob": "bytes", "words": "utf8[]"}) as writer:
        writer.extend({"blob": b"%999d" % i, "words": ["a", str(i)]} for i in range(3000))
    s3.put(str(tmp_path / "data"), f"{bucket}/data", recursive=True)
    with granular.tools.view(f"{bucket}/data".replace("://", "://id:secret@")) as viewer:
        connection = http.client.HTTPConnection(viewer.url.split("/")[2])

        def get(path, **headers):
            proxy.reset()
            connection.request("GET", f"/{viewer.url.split('/')[3]}{path}", headers=headers)
            body = connection.getresponse().read()
            assert len(proxy.requests) < 30
            return body

        assert json.loads(get("/dataset"))["name"] == f"{bucket}/data"
        cells = json.loads(get(f"/cells?key=1&rows={','.join(map(str, range(2000, 2020)))}"))
        assert [cell["items"][1]["text"] for cell in cells] == [str(i) for i in range(2000, 2020)]
        assert get("/file?key=0&row=2999", Range="bytes=-5") == b" 2999"
        connection.close()


def test_the_page_finds_things_in_a_bucket(tmp_path, bucket, s3, show, expect):
    spec = {"image": "png", "label": "int", "words": "utf8[]"}
    with granular.ShardedDatasetWriter(tmp_path / "data", spec, shardlen=50) as writer:
        for n in range(150):
            image = np.zeros((1 + n % 11, 8, 3), np.uint8)
            writer.append({"image": image, "label": n % 2, "words": ["a", f"word {n}"]})
    s3.put(str(tmp_path / "data"), f"{bucket}/data", recursive=True)
    page = show(f"{bucket}/data")
    page.get_by_label("1: 75 datapoints").click()
    page.get_by_label("Search all text").fill("WORD 14")
    expect(page.locator("tbody .index")).to_have_text(["141", "143", "145", "147", "149"])
    page.get_by_label("Sort by image").click()
    expect(page.locator("tbody .index")).to_have_text(["143", "145", "147", "149", "141"])
    expect(page.locator("tbody tr").first).to_contain_text("8 \N{MULTIPLICATION SIGN} 1,")
    expect(page.locator("tbody tr").first.locator("li")).to_have_text(["a", "word 143"])


def test_large_values_in_a_bucket_are_sorted_by_their_headers(tmp_path, bucket, s3):
    sizes = [90_000, 50_000, 70_000, 80_000, 60_000]
    with granular.DatasetWriter(tmp_path / "data", {"x": "array"}) as writer:
        writer.extend({"x": np.zeros(size, np.uint8)} for size in sizes)
    s3.put(str(tmp_path / "data"), f"{bucket}/data", recursive=True)
    with granular.tools.view(f"{bucket}/data") as viewer:
        _, _, host, secret, _ = viewer.url.split("/")
        connection, found = http.client.HTTPConnection(host), {"scanned": 0}
        while found["scanned"] < len(sizes):
            connection.request("GET", f"/{secret}/matches?query=sort%3Dx")
            found = json.load(connection.getresponse())
        connection.close()
    assert found["rows"] == np.argsort(sizes).tolist()
