"""When a run's HTTP client is refused a connection, it is connected to the keeper instead."""

import json
import os
import socket
import traceback
from types import ModuleType
from typing import Any

KEEPER = "AMP_PARITY_DOWNLOADS"  # this variable holds its port, its secret and the run's id

_CLIENTS = ("http.client", "urllib3", "httpcore")  # requests, botocore and httpx stand on these


def relay_connections() -> None:
    connect = socket.socket.connect

    def connect_or_relay(self: socket.socket, address: Any) -> None:
        try:
            connect(self, address)
        except PermissionError:
            callers = (
                frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)
            )
            if self.family == socket.AF_UNIX or not any(c.startswith(_CLIENTS) for c in callers):
                raise
            with socket.socket() as relay:
                connect(relay, ("127.0.0.1", int(port)))
                _ask(relay, [secret, int(run), *address[:2]], OSError)
                os.dup2(relay.fileno(), self.fileno(), inheritable=False)
            self.settimeout(self.gettimeout())

    port, secret, run = os.environ[KEEPER].split()
    socket.socket.connect = connect_or_relay  # type: ignore[assignment, method-assign]


def relay_tls(ssl: ModuleType) -> None:
    """Leaves TLS to the keeper, which could not tell a download from an upload otherwise."""
    wrap = ssl.SSLContext.wrap_socket
    keeper = "127.0.0.1", int(os.environ[KEEPER].split()[0])

    def wrap_or_relay(context: Any, sock: socket.socket, *arguments: Any, **options: Any) -> Any:
        if _peer(sock) != keeper:
            return wrap(context, sock, *arguments, **options)
        name = options.get("server_hostname")
        authorities = b"".join(context.get_ca_certs(binary_form=True)).hex()
        _ask(sock, [name, context.verify_mode != ssl.CERT_NONE, authorities], ssl.SSLError)
        timeout = sock.gettimeout()
        secured = _Secured(fileno=sock.detach())
        secured.server_hostname = name
        secured.settimeout(timeout)
        return secured

    ssl.SSLContext.wrap_socket = wrap_or_relay


class _Secured(socket.socket):
    """It answers what clients ask of a socket with TLS. The keeper has checked the certificate."""

    server_hostname: str | None

    def getpeercert(self, binary_form: bool = False) -> dict[str, Any]:
        return {"subjectAltName": [("DNS", self.server_hostname)]}

    def selected_alpn_protocol(self) -> None:
        return None


def _peer(sock: socket.socket) -> Any:
    try:
        return sock.getpeername()
    except OSError:
        return None


def _ask(keeper: socket.socket, request: list[Any], failure: type[OSError]) -> None:
    keeper.sendall(json.dumps(request).encode() + b"\n")
    with keeper.makefile("rb", buffering=0) as answers:
        answer = answers.readline()
    if not answer:
        raise ConnectionResetError("loop's sandbox has closed the connection.")
    if problem := json.loads(answer):
        raise failure(*problem)
