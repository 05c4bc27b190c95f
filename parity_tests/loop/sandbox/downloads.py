"""The keeper makes a run's HTTP requests for it, if they only read, and once for all runs.

A client sends a line of JSON to say where it wants to connect, and another for TLS, and gets a
line for each. All else on the connection is plain HTTP.
"""

import json
import os
import re
import socket
import ssl
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from errno import ETIMEDOUT
from functools import cache
from hashlib import sha256
from http.client import HTTPException, HTTPMessage, HTTPResponse, parse_headers
from io import BufferedReader

from parity_tests.loop.sandbox.tracer import Tracer

# These only read, whatever their method: the sizes of files on the Hub, and a token for AWS.
_READING = re.compile(r"/api/\w+/.+/paths-info/|/latest/api/token$")
# Other headers, such as the id of a request, do not change the answer.
_DECIDING = ("Host", "Range", "Accept", "Accept-Encoding", "If-None-Match", "If-Modified-Since")
_ABOUT_THE_CONNECTION = ("connection", "keep-alive")
_SECONDS_TO_CONNECT = 10
_BLOCK = 1 << 20


def serve(client: socket.socket, secret: str, scratch: str, tracers: Mapping[int, Tracer]) -> None:
    problems = (OSError, HTTPException, LookupError, TypeError, ValueError)
    with suppress(*problems), client, client.makefile("rb") as incoming, ExitStack() as stack:
        given, run, host, port = json.loads(incoming.readline(_BLOCK))
        if given == secret:  # any user of this machine can reach our port
            tracers[run].refusals.pop(f"a connection to {host}:{port}", None)
            _Relay(client, incoming, stack, tracers[run], scratch).serve(host, port)


class _Relay:
    def __init__(
        self,
        client: socket.socket,
        incoming: BufferedReader,
        stack: ExitStack,
        tracer: Tracer,
        scratch: str,
    ) -> None:
        self._client, self._incoming, self._stack = client, incoming, stack
        self._tracer, self._scratch = tracer, scratch

    def serve(self, host: str, port: int) -> None:
        try:
            self._server = socket.create_connection((host, port), _SECONDS_TO_CONNECT)
        except OSError as problem:
            self._report(problem)
            return
        self._stack.callback(lambda: self._server.close())
        self._server.settimeout(None)
        self._report(None)
        while line := self._incoming.readline(_BLOCK):
            if line.startswith(b"["):
                self._secure(*json.loads(line))
                continue
            method, target, _ = line.decode("latin-1").split()
            headers = parse_headers(self._incoming)
            if method == "CONNECT":  # the client goes through a proxy
                tunnel = self._request(method, target, headers)
                self._client.sendall(b"HTTP/1.1 %d \r\n\r\n" % tunnel.status)
                tunnel.close()
            elif method in ("GET", "HEAD") or _READING.search(target):
                self._fetch(method, target, headers)
                return
            else:
                self._swallow(method, target, headers)
                return

    def _report(self, problem: OSError | None) -> None:
        report = problem and [problem.errno or ETIMEDOUT, problem.strerror or str(problem)]
        self._client.sendall(json.dumps(report).encode() + b"\n")

    def _secure(self, name: str | None, verifies: bool, authorities: str) -> None:
        try:
            context = _context(verifies, authorities)
            self._server = context.wrap_socket(self._server, server_hostname=name)
        except OSError as problem:
            self._report(problem)
            raise
        self._report(None)

    def _request(
        self, method: str, target: str, headers: HTTPMessage, body: bytes = b""
    ) -> HTTPResponse:
        lines = [f"{method} {target} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items())]
        self._server.sendall(_head(lines) + body)
        response = self._stack.enter_context(HTTPResponse(self._server, method=method))
        response.begin()
        return response

    def _fetch(self, method: str, target: str, headers: HTTPMessage) -> None:
        body = self._incoming.read(int(headers.get("Content-Length", 0)))
        request = repr([method, target, body, *map(headers.get, _DECIDING)])
        # A run that asks again, for the next batch or until a job is done, gets the next answer.
        self._tracer.requests[request] += 1
        key = sha256(f"{self._tracer.requests[request]} {request}".encode()).hexdigest()
        kept = f"{self._scratch}/{key}"
        if os.path.exists(kept):
            with open(kept, "rb") as file:
                self._client.sendfile(file)
            return
        response = self._request(method, target, headers, body)
        with tempfile.NamedTemporaryFile(dir=self._scratch) as copy:
            for block in _blocks(response):
                copy.write(block)
                copy.flush()
                if response.isclosed() and response.status != 429 and response.status < 500:
                    with suppress(FileExistsError):  # once the client has all, its run may end
                        os.link(copy.name, kept)
                self._client.sendall(block)

    def _swallow(self, method: str, target: str, headers: HTTPMessage) -> None:
        """Says that all went well, so that the script goes on."""
        self._tracer.refuse(f"a {method} request to {headers.get('Host')}")
        body = b"{}" if method == "POST" else b""
        if re.search(r"[?&]upload(s|Id)\b", target):  # S3 takes a large file in parts
            body = b"<Result><UploadId>0</UploadId></Result>"
        lines = [
            "HTTP/1.1 200 OK",
            'ETag: "0"',
            f"Content-Length: {len(body)}",
            "Connection: close",
        ]
        self._client.sendall(_head(lines) + body)
        self._client.shutdown(socket.SHUT_WR)
        while self._incoming.read1(_BLOCK):
            pass


def _head(lines: list[str]) -> bytes:
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def _blocks(response: HTTPResponse) -> Iterator[bytes]:
    """Yields the response as it arrives. It is closed when the last block comes, and not before."""
    headers = [
        f"{k}: {v}" for k, v in response.getheaders() if k.lower() not in _ABOUT_THE_CONNECTION
    ]
    block = _head([f"HTTP/1.1 {response.status} {response.reason}", *headers, "Connection: close"])
    is_chunked = response.chunked and response.length != 0
    while response.length != 0:
        yield block
        data = response.read1(_BLOCK)
        if not data and response.length:
            raise HTTPException("The server sent less than it promised.")
        block = b"%x\r\n%s\r\n" % (len(data), data) if is_chunked else data
        if not data:
            break
    response.close()
    yield block


@cache
def _context(verifies: bool, authorities: str) -> ssl.SSLContext:
    """Returns a context that trusts what the client's does, and what the system does."""
    context = ssl.create_default_context()
    if authorities:
        context.load_verify_locations(cadata=bytes.fromhex(authorities))
    if not verifies:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
