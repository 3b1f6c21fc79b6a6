import collections
import http.client
import json
import urllib.parse

import pytest

import granular
import granular.tools

Reply = collections.namedtuple("Reply", "status headers body")


class Client:
    def __init__(self, url):
        address = urllib.parse.urlsplit(url)
        self.port, self.root = address.port, address.path.removesuffix("/")
        self.connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)

    def get(self, path, method="GET", **headers):
        self.connection.request(method, self.root + path, headers=headers)
        reply = self.connection.getresponse()
        return Reply(reply.status, reply.headers, reply.read())

    def json(self, path):
        return json.loads(self.get(path).body)

    def cells(self, key, rows, more=""):
        return self.json(f"/cells?key={key}&rows={','.join(map(str, rows))}{more}")

    def cell(self, key=0, row=0, more=""):
        (cell,) = self.cells(key, [row], more)
        return cell


@pytest.fixture
def serve():
    running = []

    def serve(dataset, **options):
        viewer = granular.tools.view(dataset, **options)
        running.append((viewer, Client(viewer.url)))
        return running[-1][1]

    yield serve
    for viewer, client in running:
        viewer.close()
        client.connection.close()


@pytest.fixture
def connect():
    return Client


@pytest.fixture
def damage():
    def damage(file, at):
        data = bytearray(file.read_bytes())
        data[at] ^= 1
        file.write_bytes(data)

    return damage
