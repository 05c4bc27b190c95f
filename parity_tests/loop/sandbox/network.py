"""A run may reach the sockets that its own processes have opened, and the name servers."""

import os
import socket
import struct
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from errno import EACCES, EADDRINUSE, ECONNREFUSED
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from parity_tests.loop.sandbox.call import Call
from parity_tests.loop.sandbox.files import Files
from parity_tests.loop.sandbox.kernel import error
from parity_tests.loop.sandbox.view import View

_LONGEST_ADDRESS, _LONGEST_PATH = 128, 107
_MESSAGE, _MESSAGE_IN_A_ROW = 56, 64  # the sizes of msghdr and mmsghdr
_LISTENING = "0A"


class Network(ExitStack):
    def __init__(
        self,
        view: View,
        files: Files,
        scratch: bytes,
        threads: Collection[int],
        refuse: Callable[[str], None],
        port_for_downloads: int,
    ) -> None:
        super().__init__()
        self._view, self._files, self._scratch = view, files, scratch
        self._threads = threads
        self._refuse = refuse
        self._port_for_downloads = port_for_downloads
        self._sinks: dict[str, socket.socket] = {}
        self._aliases: dict[bytes, bytes] = {}

    def bind(self, call: Call) -> None:
        if path := _path(_address(call, call[1], call.integer(2))):
            place = self._files.locate(call, path, follow=False)
            if os.path.lexists(place.actual):
                raise error(EADDRINUSE)
            actual = place.actual if place.is_outside else self._view.claim(place.path)
            call[1] = address = self._address_of(actual)
            call[2] = len(address)

    def connect(self, call: Call, index: int, sends: bool = False) -> None:
        given = _address(call, call[index], call.integer(index + 1))
        if (address := self._allowed(call, given, sends)) != given:
            call[index], call[index + 1] = address, len(address)

    def send_message(self, call: Call) -> None:
        message = call.read(call[1], _MESSAGE)
        given = _address(call, *struct.unpack_from("Pi", message))
        if (address := self._allowed(call, given, sends=True)) != given:
            call[1] = struct.pack("Pi", call.push(address), len(address)) + message[12:]

    def send_messages(self, call: Call) -> None:
        for index in range(call.integer(2)):
            message = call.read(call[1] + index * _MESSAGE_IN_A_ROW, _MESSAGE)
            given = _address(call, *struct.unpack_from("Pi", message))
            if self._allowed(call, given, sends=True) != given:
                raise error(EACCES)

    def _allowed(self, call: Call, address: bytes, sends: bool) -> bytes:
        """Returns the address that the call may use in the place of this one."""
        family = int.from_bytes(address[:2], "little")
        if family == socket.AF_NETLINK or (family == socket.AF_UNSPEC and not (sends and address)):
            return address
        if family in (socket.AF_INET, socket.AF_INET6):
            return self._allowed_on_internet(call, address, family, sends)
        if family != socket.AF_UNIX:
            raise self._refusal(f"a socket of family {family}")
        if path := _path(address):
            place = self._files.locate(call, path, follow=True)
            os.stat(place.actual)  # a socket that does not exist is not worth a refusal
            if self._view.is_in_shadow(place.actual) or self._files.is_in_mailbox(place):
                return self._address_of(place.actual)
            raise self._refusal(os.fsdecode(path))
        name = os.fsdecode(address[2:].replace(b"\0", b"@"))
        named = {row[6] for row in _table("unix") if " ".join(row[7:]) == name}
        self._check_owner(named - {"0"}, name)  # a connection has no inode until it is accepted
        return address

    def _allowed_on_internet(self, call: Call, address: bytes, family: int, sends: bool) -> bytes:
        port = int.from_bytes(address[2:4], "big")
        span = slice(4, 8) if family == socket.AF_INET else slice(8, 24)
        given = ip_address(address[span])
        host = getattr(given, "ipv4_mapped", None) or given
        if port == 53 and host in _name_servers():
            return address
        protocol = os.getxattr(f"/proc/{call.thread}/fd/{call.integer(0)}", "system.sockprotoname")
        kind = "udp" if protocol.startswith(b"UDP") else "tcp"
        if (kind, str(host), port) == ("tcp", "127.0.0.1", self._port_for_downloads):
            return address
        listeners = {
            row[9]
            for row in _table(kind) + _table(kind + "6")
            if row[1].endswith(f":{port:04X}") and (kind == "udp" or row[3] == _LISTENING)
        }
        is_local = _is_local(family, str(given))
        if kind == "tcp":
            if not is_local:
                raise self._refusal(f"{host}:{port}")
            self._check_owner(listeners, f"{host}:{port}")
        elif not (is_local and listeners and listeners <= self._sockets()):
            # Programs connect in this way only to learn their own address, so it must succeed.
            if sends:
                self._refuse(f"a message to {host}:{port}")
            own_host, own_port = self._sink(family, str(given)).getsockname()[:2]
            changed = bytearray(address)
            changed[2:4], changed[span] = own_port.to_bytes(2, "big"), ip_address(own_host).packed
            return bytes(changed)
        return address

    def _check_owner(self, listeners: set[str], name: str) -> None:
        if not listeners:
            raise error(ECONNREFUSED)  # a rank tries again until the first rank listens
        if not listeners <= self._sockets():
            raise self._refusal(name)

    def _sockets(self) -> set[str]:
        """Returns the inodes of the sockets that the run holds."""
        found = set()
        for process in {str(thread) for thread in self._threads} & set(os.listdir("/proc")):
            with suppress(OSError):
                for link in Path("/proc", process, "fd").iterdir():
                    with suppress(OSError):
                        found.add(os.readlink(link).removeprefix("socket:[").removesuffix("]"))
        return found

    def _sink(self, family: int, host: str) -> socket.socket:
        """Returns a socket that nobody reads, at our own address on the way to that host."""
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))  # this only looks up the route
            own = probe.getsockname()[0]
        if own not in self._sinks:
            self._sinks[own] = self.enter_context(socket.socket(family, socket.SOCK_DGRAM))
            self._sinks[own].bind((own, 0))
        return self._sinks[own]

    def _address_of(self, path: bytes) -> bytes:
        """Returns the address of a unix socket, by way of a link if its path is too long."""
        if len(path) > _LONGEST_PATH:
            folder, name = os.path.split(path)
            if folder not in self._aliases:
                self._aliases[folder] = b"%s/%d" % (self._scratch, len(self._aliases))
                os.symlink(folder, self._aliases[folder])
            path = self._aliases[folder] + b"/" + name
        return struct.pack("H", socket.AF_UNIX) + path

    def _refusal(self, name: str) -> OSError:
        self._refuse(f"a connection to {name}")
        return error(EACCES)


def _address(call: Call, pointer: int, size: int) -> bytes:
    return call.read(pointer, min(size, _LONGEST_ADDRESS)) if pointer and size > 0 else b""


def _path(address: bytes) -> bytes:
    """Returns the path of a unix socket, which is empty for any other address."""
    is_unix = address[:2] == struct.pack("H", socket.AF_UNIX)
    return address[2:].partition(b"\0")[0] if is_unix else b""


def _table(name: str) -> list[list[str]]:
    with suppress(FileNotFoundError):  # a kernel may lack IPv6
        lines = os.fsdecode(Path("/proc/net", name).read_bytes()).splitlines()
        return [line.split() for line in lines[1:]]
    return []


def _is_local(family: int, host: str) -> bool:
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.bind((host, 0))
        return True
    return False


def _name_servers() -> list[IPv4Address | IPv6Address]:
    with suppress(OSError, ValueError):
        rows = [line.split() for line in Path("/etc/resolv.conf").read_text().splitlines()]
        return [ip_address(row[1].partition("%")[0]) for row in rows if row[:1] == ["nameserver"]]
    return []
