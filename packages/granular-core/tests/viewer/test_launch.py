import os
import shutil
import signal
import socket
import subprocess
import sys
import threading

import pytest

import granular
import granular.tools
from granular_cli import main


def test_the_browser_gets_an_address_that_works_once(tmp_path, write, monkeypatch, capsys, connect):
    def browse(address):
        client, root = connect(address), connect(capsys.readouterr().out.split()[-3]).root
        assert root not in address
        if sys.platform == "linux" and os.geteuid():
            with monkeypatch.context() as patch:
                patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
                assert client.get("/").status == 403
        elif sys.platform == "linux":  # A socket belongs to the user who made it.
            os.seteuid(65534)
            try:
                stranger = connect(address)
                stranger.connection.sock = socket.socket()
            finally:
                os.seteuid(0)
            stranger.connection.sock.connect(("127.0.0.1", client.port))
            assert stranger.get("/").status == 403
            stranger.connection.close()
        assert client.get("/").headers["Location"] == f"{root}/"
        assert client.get("/").status == 403
        client.connection.close()
        opened.append(address)
        raise KeyboardInterrupt

    opened = []
    monkeypatch.setattr("webbrowser.open", browse)
    assert main(["view", str(write(tmp_path / "data", {"x": "int"}, [{"x": 1}])), "--open"]) == 0
    assert opened


def test_closing_ends_every_thread_and_frees_the_port(tmp_path, write, capfd, connect):
    path = write(tmp_path / "data", {"x": "bytes"}, [{"x": bytes(20_000_000)}])
    before = set(threading.enumerate())
    with granular.tools.view(path) as viewer:
        idle, stalled, gone = (connect(viewer.url) for _ in range(3))
        for client in stalled, gone:
            client.connection.request("GET", f"{client.root}/file?key=0&row=0")
            client.connection.sock.recv(1)
        gone.connection.close()
        assert idle.get("/").status == 200
    viewer.close()
    assert set(threading.enumerate()) <= before
    granular.tools.view(path, port=idle.port).close()
    idle.connection.close()
    stalled.connection.close()
    assert capfd.readouterr() == ("", "")


def test_the_command_explains_why_it_cannot_start(tmp_path, write, capsys):
    path = str(write(tmp_path / "data", {"x": "int"}, [{"x": 1}]))
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for arguments, words in [
            ([path, "--port", str(busy.getsockname()[1])], "it is in use. Choose another"),
            ([path, "--port", "65536"], "from 0 to 65535"),
            ([str(tmp_path / "nothing")], "nothing"),
        ]:
            assert main(["view", *arguments]) == 1
            (line,) = capsys.readouterr().err.splitlines()
            assert words in line


@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
def test_the_command_names_its_own_option_and_the_page_learns_of_gaps(
    tmp_path, write, serve, capsys
):
    path = write(tmp_path / "data", {"x": "utf8"}, [{"x": "ab"}] * 9, shardlen=3)
    shutil.rmtree(path / "000001")
    assert main(["view", str(path)]) == 1
    assert capsys.readouterr().err.endswith("that are there, pass --no-strict.\n")
    os.truncate(path / "000002/x.bag", 3)
    gaps = serve(path, strict=False).json("/dataset")["gaps"]
    assert gaps == [{"at": 3, "lost": 3, "shard": 1}, {"at": 4, "lost": 2, "shard": 2}]
    shutil.rmtree(path / "000000")  # It has the manifest.
    assert granular.datasets.gaps(path) == [(0, None, 0), (0, None, 1)]


def test_the_command_shows_what_is_left_until_ctrl_c(tmp_path, write, connect):
    path = write(tmp_path / "data", {"x": "utf8"}, [{"x": "ab"}, {"x": "cd"}])
    os.truncate(path / "x.bag", 3)
    command = [sys.executable, "-m", "granular", "view", path, "--no-strict"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell may ignore it.
    ) as process:
        try:
            client = connect(process.stdout.readline().split()[-3])
            assert client.json("/dataset")["length"] == 1
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30) == ("", "") and process.returncode == 0
            client.connection.close()
        finally:
            process.kill()
