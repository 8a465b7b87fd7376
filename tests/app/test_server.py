"""`wsod-fss app` as a process."""

import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from wsod_fss.cli.main import main


@contextmanager
def start_app(*arguments, cwd):
    """Yield the process, and a function that sends it a request with the printed token."""
    command = [sys.executable, "-m", "wsod_fss.cli", "app", "--no-browser", *arguments]
    with subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, text=True) as process:
        try:
            pattern = r"(http://127\.0\.0\.1:\d+)/\?token=([\w-]{32,})\n"
            origin, printed_token = re.fullmatch(pattern, process.stdout.readline()).groups()

            def send_request(method, path, body=None, token=printed_token):
                headers, data = {"Content-Type": "application/json"}, json.dumps(body).encode()
                request = Request(f"{origin}{path}token={token}", data, headers, method=method)
                return json.load(build_opener(ProxyHandler({})).open(request, timeout=60))

            yield process, send_request
        finally:
            process.kill()


def test_tags_survive_a_kill_and_sigterm_exits_with_130(image_directory, tmp_path):
    with start_app(image_directory, cwd=tmp_path) as (_, send_request):
        with pytest.raises(HTTPError, match="401"):
            send_request("GET", "/?", token="")
        send_request("PUT", "/api/images/0/tags?", {"tags": [["cat", 1]]})
    assert "a.png,cat,1" in (tmp_path / "wsod_fss_project/tags.csv").read_text()
    with start_app(cwd=tmp_path) as (process, send_request):
        assert send_request("GET", "/api/state?task=detect&")["current"]["tags"] == [["cat", 1]]
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "waitress", None)
    assert main(["app"]) == 2
    assert 'pip install "wsod_fss[app]"' in capsys.readouterr().err


def test_a_port_in_use_is_a_one_line_error(image_directory, tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        arguments = [str(image_directory), "--project", str(tmp_path / "project"), "--port", port]
        assert main(["app", *arguments]) == 2
    assert re.fullmatch(f"error: --port {port}: cannot listen .*\n", capsys.readouterr().err)
