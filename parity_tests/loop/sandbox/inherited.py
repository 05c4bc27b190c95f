"""A fork shares open files and some memory with its parent. Here it gets its own of each."""

import fcntl
import mmap
import os
import stat
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from parity_tests.loop.sandbox.kernel import file_in_memory, libc

_MAP_FIXED = 0x10
_RIGHTS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}

_Identity = tuple[int, int]
_old_streams: list[object] = []


def separate(keep: int) -> None:
    """Replaces all but the descriptor `keep`. Files are opened again, and so in the run's view."""
    statuses = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # the listing itself had one
            if descriptor > 2 and descriptor != keep:
                statuses[descriptor] = os.fstat(descriptor)
    copies: dict[_Identity, int] = {}  # so that what was one deleted file stays one
    pipes: dict[int, list[int]] = defaultdict(list)
    for descriptor, status in statuses.items():
        has_path = os.readlink(f"/proc/self/fd/{descriptor}").startswith("/")
        if has_path and (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            _reopen(descriptor, status, copies)
        elif stat.S_ISFIFO(status.st_mode):
            pipes[status.st_ino].append(descriptor)
        elif not stat.S_ISCHR(status.st_mode) or os.isatty(descriptor):
            _silence(descriptor)
    for ends in pipes.values():
        _renew_pipe(ends)
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n")[:-1]:
        if line.split(maxsplit=2)[1][1::2] == "ws":
            _remap(line, copies)
    for copy in copies.values():
        os.close(copy)


def redirect_streams(output: Path) -> None:
    _replace(0, os.open(os.devnull, os.O_RDONLY))
    for descriptor in (1, 2):
        _replace(descriptor, os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644))
    # pytest has replaced these objects. The old ones must live on, or they would close their files.
    _old_streams.extend([sys.stdin, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__])
    for descriptor, name in enumerate(["stdin", "stdout", "stderr"]):
        os.set_inheritable(descriptor, True)
        mode = "w" if descriptor else "r"
        stream = os.fdopen(descriptor, mode, 1, "utf-8", "backslashreplace", closefd=False)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _replace(descriptor: int, new: int) -> None:
    if new != descriptor:
        is_inheritable = descriptor <= 2 or os.get_inheritable(descriptor)
        os.dup2(new, descriptor, is_inheritable)
        os.close(new)


def _silence(descriptor: int) -> None:
    """The number stays taken, since some object still believes that it owns it."""
    _replace(descriptor, os.open(os.devnull, os.O_RDWR))


def _reopen(descriptor: int, status: os.stat_result, copies: dict[_Identity, int]) -> None:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~(os.O_TMPFILE | os.O_NOFOLLOW)
    if flags & os.O_PATH:
        return
    path = f"/proc/self/fd/{descriptor}"
    offset = os.lseek(descriptor, 0, os.SEEK_CUR)
    try:
        if not status.st_nlink and flags & os.O_ACCMODE:
            if (identity := (status.st_dev, status.st_ino)) not in copies:
                copy = copies[identity] = file_in_memory()
                with open(path, "rb") as source:
                    while os.sendfile(copy, source.fileno(), None, 1 << 30):
                        pass
            path = f"/proc/self/fd/{copies[identity]}"
        _replace(descriptor, os.open(path, flags))
        os.lseek(descriptor, offset, os.SEEK_SET)
    except (PermissionError, FileNotFoundError):  # such as a log that root has opened for us
        _silence(descriptor)


def _renew_pipe(ends: list[int]) -> None:
    """A pipe with both ends here, like a queue's, is made anew. Any other leads to a stranger."""
    flags = {end: fcntl.fcntl(end, fcntl.F_GETFL) for end in ends}
    if {flag & os.O_ACCMODE for flag in flags.values()} != {os.O_RDONLY, os.O_WRONLY}:
        for end in ends:
            _silence(end)
        return
    new = os.pipe()
    for end, flag in flags.items():
        _replace(end, os.dup(new[flag & os.O_ACCMODE]))
        fcntl.fcntl(end, fcntl.F_SETFL, flag)
    for end in new:
        os.close(end)


def _remap(line: str, copies: dict[_Identity, int]) -> None:
    """Puts other shared memory, with the same content, where this line of `maps` describes some."""
    span, rights, offset_text, device, inode, *rest = line.split(maxsplit=5)
    start, end = (int(address, 16) for address in span.split("-"))
    offset, path = int(offset_text, 16), "".join(rest)
    identity = os.makedev(*(int(part, 16) for part in device.split(":"))), int(inode)
    if identity in copies:
        backing = os.dup(copies[identity])
    elif os.path.isfile(path):
        backing = os.open(path, os.O_RDWR)
    elif path.startswith("/dev/") and os.path.exists(path):
        return  # it is a device's memory
    else:
        backing, offset = file_in_memory(), 0
        os.ftruncate(backing, end - start)
        done = 0
        with suppress(OSError):  # a mapping may reach beyond the end of its file
            while done < end - start:
                done += libc("write", backing, start + done, min(end - start - done, 1 << 30))
    protection = sum(_RIGHTS.get(letter, 0) for letter in rights)
    libc("mmap", start, end - start, protection, mmap.MAP_SHARED | _MAP_FIXED, backing, offset)
    os.close(backing)
