"""These are the few calls to Linux that Python does not offer."""

import ctypes
import os
import platform
import struct
from collections.abc import Iterable
from contextlib import suppress

MACHINES = ("x86_64", "aarch64")

_SET_DUMPABLE, _SET_SECCOMP, _SET_NO_NEW_PRIVS, _SET_PTRACER = 4, 22, 38, 0x59616D61
_PIDFD_OPEN, _CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 434, 444, 445, 446
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_WRITE_FILE, _REMOVE_AND_MAKE, _MOVE, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14

_libc = ctypes.PyDLL(None, use_errno=True)
_ptrace = _libc["ptrace"]
_ptrace.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p]


def libc(name: str, *arguments: int | bytes) -> int:
    """Calls a function of the C library that does not block, and raises its error."""
    function = getattr(_libc, name)
    function.restype = ctypes.c_long if name in ("mmap", "syscall") else ctypes.c_int
    result: int = function(*[ctypes.c_long(a) if isinstance(a, int) else a for a in arguments])
    if result == -1:
        raise error(ctypes.get_errno())
    return result


def ptrace(request: int, thread: int, address: int = 0, data: object = 0) -> None:
    if _ptrace(request, thread, address, data) == -1:
        raise error(ctypes.get_errno())


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


# conda builds its Python for an old C library, so its `os` lacks the next two.


def file_in_memory() -> int:
    return libc("syscall", _MEMFD_CREATE[platform.machine()], b"copy", 1)  # it closes on exec


def handle_of(pid: int) -> int:
    """Returns a descriptor that is readable once the process ends."""
    return libc("syscall", _PIDFD_OPEN, pid, 0)


def landlock_version() -> int:
    return libc("syscall", _CREATE_RULESET, 0, 0, 1)


def write_only_in(paths: Iterable[str]) -> None:
    """Has Landlock forbid this process, and all that it starts, to write anywhere else."""
    version = landlock_version()
    of_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    of_folders = of_files | _REMOVE_AND_MAKE | (_MOVE if version >= 2 else 0)
    rules = libc("syscall", _CREATE_RULESET, struct.pack("Q", of_folders), 8, 0)
    for path in paths:
        with suppress(FileNotFoundError):
            handle = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", of_folders if os.path.isdir(handle) else of_files, handle)
            libc("syscall", _ADD_RULE, rules, 1, rule, 0)
            os.close(handle)
    libc("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)


def filter_calls(program: bytes) -> None:
    """Has seccomp run this program on each system call, here and in all that we start."""
    code = ctypes.create_string_buffer(program)
    libc("prctl", _SET_SECCOMP, 2, struct.pack("HP", len(program) // 8, ctypes.addressof(code)))


def admit_tracer(pid: int) -> None:
    """Lets that process trace this one, although it is not our parent."""
    libc("prctl", _SET_DUMPABLE, 1, 0, 0, 0)
    with suppress(OSError):  # a kernel without Yama neither knows nor needs this
        libc("prctl", _SET_PTRACER, pid, 0, 0, 0)
