import http.client
import json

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
        cells = json.loads(get("/cells?key=1&row=2000&rows=20"))
        assert [cell["items"][1]["text"] for cell in cells] == [str(i) for i in range(2000, 2020)]
        assert get("/file?key=0&row=2999", Range="bytes=-5") == b" 2999"
        connection.close()
