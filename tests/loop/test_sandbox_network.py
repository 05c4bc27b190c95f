"""A run reads from the user's servers, tells them nothing, and still reaches its own processes."""

import os
import select
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, IncompleteRead
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import URLError
from urllib.request import Request, urlopen

import pytest

from tests.support import ROOT


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        body = b"answer %d" % len(self.server.requests)
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("Location", "/chunks")
        if self.path == "/chunks":
            self.send_header("Transfer-Encoding", "chunked")
            body = b"3\r\nin \r\n6\r\nchunks\r\n0\r\n\r\n"
        else:
            self.close_connection = self.path == "/cut"
            self.send_header("Content-Length", len(body) + self.close_connection)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.url = f"http{'s' if context else ''}://localhost:{server.server_port}"
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["stream", "datagram"]
)
@pytest.mark.parametrize("where", ["port", "path", "abstract"])
def test_a_run_reaches_only_its_own_sockets(confined, tmp_path, monkeypatch, where, kind):
    def listening(name):
        server = socket.socket(family, kind)
        names = {"port": ("127.0.0.1", 0), "path": name, "abstract": f"\0{os.getpid()}{name}"}
        server.bind(names[where])
        if kind == socket.SOCK_STREAM:
            server.listen()
        return server

    def send(address):
        for attempt in (
            lambda client: (client.connect(address), client.send(b"x")),
            lambda client: client.sendto(b"x", address),
            lambda client: client.sendmsg([b"x"], [], 0, address),
        ):
            with socket.socket(family, kind) as client, suppress(OSError):
                attempt(client)

    def was_reached(server):
        return bool(select.select([server], [], [], 0)[0])

    def script():
        send(address)
        with listening("own") as own:
            send(own.getsockname())
            return was_reached(own)

    family = socket.AF_INET if where == "port" else socket.AF_UNIX
    monkeypatch.chdir(tmp_path)
    with listening("users") as users:
        address = users.getsockname()
        assert confined(script)
        assert len(confined.refusals) == 1
        assert not was_reached(users)
        send(address)
        assert was_reached(users)


def test_downloads_are_made_once_and_uploads_never(confined):
    def script():
        with pytest.raises(IncompleteRead):
            urlopen(f"{server.url}/cut").read()
        assert urlopen(f"{server.url}/log", data=bytes(10**7)).status == 200
        head = urlopen(Request(f"{server.url}/data", method="HEAD")).headers["Content-Length"]
        return head, [urlopen(server.url + path).read() for path in ("/data", "/data", "/moved")]

    with serving() as server:
        for _ in range(2):
            assert confined(script) == ("8", [b"answer 3", b"answer 4", b"in chunks"])
            assert confined.refusals == [f"a POST request to localhost:{server.server_port}"]
    once = ["HEAD /data", "GET /data", "GET /data", "GET /moved", "GET /chunks"]
    assert server.requests == ["GET /cut", *once, "GET /cut"]


@pytest.mark.long
def test_a_new_python_can_download(confined, monkeypatch):
    program = """if True:
        import sys, urllib.request
        sys.stdout.buffer.write(urllib.request.urlopen(sys.argv[1]).read())
    """
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "parity_tests/loop/inside/startup"))
    with serving() as server:
        command = [sys.executable, "-c", program, server.url]
        assert confined(subprocess.check_output, command) == b"answer 1"


def test_a_download_through_a_proxy(confined):
    def script():
        connection = HTTPConnection("127.0.0.1", server.server_port)
        connection.set_tunnel("localhost", server.server_port)
        connection.request("GET", "/data")
        return connection.getresponse().read()

    def open_tunnel(self):
        self.send_response(200)
        self.end_headers()
        self.close_connection = False

    with serving() as server:
        server.RequestHandlerClass = type("Proxy", (Handler,), {"do_CONNECT": open_tunnel})
        assert confined(script) == b"answer 1"


@pytest.mark.long
def test_a_download_trusts_whom_the_client_trusts(confined, tmp_path):
    def script():
        with pytest.raises(URLError, match="CERTIFICATE_VERIFY_FAILED"):
            urlopen(server.url)
        contexts = ssl.create_default_context(cafile=certificate), ssl._create_unverified_context()
        urlopen(server.url, data=b"x", context=contexts[0])
        return [urlopen(server.url, context=context).read() for context in contexts]

    certificate, key = tmp_path / "certificate", tmp_path / "key"
    making = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost".split()  # noqa: SIM905
    making += ["-addext", "subjectAltName=DNS:localhost", "-out", certificate, "-keyout", key]
    subprocess.run(making, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with serving(context) as server:
        assert confined(script) == [b"answer 1", b"answer 2"]
    assert server.requests == ["GET /"] * 2


@pytest.mark.parametrize("is_imported", [False, True])
def test_an_argument_does_not_switch_a_tracker_on(confined, tmp_path, is_imported):
    def script():
        sys.path.insert(0, str(tmp_path))
        import wandb

        return wandb.init(mode="online"), os.environ["WANDB_MODE"]

    (tmp_path / "wandb.py").write_text("def init(mode): return mode\ndef login(): 1 / 0")
    with pytest.MonkeyPatch.context() as patch:
        if is_imported:
            patch.syspath_prepend(tmp_path)
            patch.setitem(sys.modules, "wandb", None)
            del sys.modules["wandb"]
            assert __import__("wandb").init(mode="online") == "online"
        assert confined(script) == ("disabled", "disabled")


@pytest.mark.long
@pytest.mark.parametrize("host", ["localhost", socket.gethostname()], ids=["localhost", "own name"])
def test_ranks_reach_one_another(confined, host):
    import torch
    import torch.distributed as distributed

    def script():
        rank = int(not (child := os.fork()))
        distributed.init_process_group("gloo", f"tcp://{host}:{port}", rank=rank, world_size=2)
        distributed.all_reduce(total := torch.tensor(rank + 1))
        if not child:
            os._exit(0)
        os.waitpid(child, 0)
        return total.item()

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    assert confined(script) == 3
    assert confined.refusals == []
