"""These are the system calls that a run stops at, and the filter that makes it stop."""

import struct
from errno import ENOSYS, EPERM
from functools import cache
from typing import Any

from parity_tests.loop.sandbox.call import IS_ARM
from parity_tests.loop.sandbox.files import Name

_PATH, _LINK = Name(0), Name(0, follows=False)
_AT, _LINK_AT, _DESCRIPTOR = Name(1, 0), Name(1, 0, follows=False), Name(None, 0)

# Each row has the number on x86-64, the number on aarch64, a method of `Files`, `Network` or
# `Tracer`, and its arguments.
_ROWS: dict[str, tuple[Any, ...]] = {
    "newfstatat": (262, 79, "status", Name(1, 0, 3), 2),
    "fstat": (5, 80, "status", _DESCRIPTOR, 1),
    "stat": (4, None, "status", _PATH, 1),
    "lstat": (6, None, "status", _LINK, 1),
    "statx": (332, 291, "status", Name(1, 0, 2), 4, True),
    "openat": (257, 56, "open", _AT, 2),
    "open": (2, None, "open", _PATH, 1),
    "creat": (85, None, "open", _PATH, None),
    "access": (21, None, "read", _PATH),
    "faccessat": (269, 48, "read", _AT),
    "faccessat2": (439, 439, "read", Name(1, 0, 3)),
    "statfs": (137, 43, "read", _PATH),
    "chdir": (80, 49, "read", _PATH),
    "execve": (59, 221, "read", _PATH),
    "execveat": (322, 281, "read", Name(1, 0, 4)),
    "getxattr": (191, 8, "read", _PATH),
    "lgetxattr": (192, 9, "read", _LINK),
    "listxattr": (194, 11, "read", _PATH),
    "llistxattr": (195, 12, "read", _LINK),
    "inotify_add_watch": (254, 27, "read", Name(1)),
    "readlink": (89, None, "read_link", _LINK, 1),
    "readlinkat": (267, 78, "read_link", _LINK_AT, 2),
    "getcwd": (79, 17, "working_folder"),
    "mkdir": (83, None, "create", _PATH),
    "mkdirat": (258, 34, "create", _AT),
    "mknod": (133, None, "create", _PATH),
    "mknodat": (259, 33, "create", _AT),
    "symlink": (88, None, "create", Name(1)),
    "symlinkat": (266, 36, "create", Name(2, 1)),
    "link": (86, None, "link", _LINK, Name(1)),
    "linkat": (265, 37, "link", Name(1, 0, 4, follows=False), Name(3, 2)),
    "unlink": (87, None, "remove", _PATH),
    "rmdir": (84, None, "remove", _PATH, True),
    "unlinkat": (263, 35, "remove", Name(1, 0, 2)),
    "rename": (82, None, "rename", _PATH, Name(1)),
    "renameat": (264, 38, "rename", _AT, Name(3, 2)),
    "renameat2": (316, 276, "rename", _AT, Name(3, 2), 4),
    "truncate": (76, 45, "change", _PATH),
    "chmod": (90, None, "change", _PATH),
    "fchmodat": (268, 53, "change", _AT),
    "fchmodat2": (452, 452, "change", Name(1, 0, 3)),
    "fchmod": (91, 52, "change", _DESCRIPTOR, (53 if IS_ARM else 268, "fp1")),
    "chown": (92, None, "change", _PATH),
    "lchown": (94, None, "change", _LINK),
    "fchownat": (260, 54, "change", Name(1, 0, 4)),
    "fchown": (93, 55, "change", _DESCRIPTOR, (54 if IS_ARM else 260, "fp120")),
    "utime": (132, None, "change", _PATH),
    "utimes": (235, None, "change", _PATH),
    "futimesat": (261, None, "change", _AT),
    "utimensat": (280, 88, "change", Name(1, 0, 3)),
    "setxattr": (188, 5, "change", _PATH),
    "lsetxattr": (189, 6, "change", _LINK),
    "fsetxattr": (190, 7, "change", _DESCRIPTOR, (5 if IS_ARM else 188, "p")),
    "removexattr": (197, 14, "change", _PATH),
    "lremovexattr": (198, 15, "change", _LINK),
    "fremovexattr": (199, 16, "change", _DESCRIPTOR, (14 if IS_ARM else 197, "p")),
    "bind": (49, 200, "bind"),
    "connect": (42, 203, "connect", 1),
    "sendto": (44, 206, "connect", 4, True),
    "sendmsg": (46, 211, "send_message"),
    "sendmmsg": (307, 269, "send_messages"),
    "kill": (62, 129, "signal", 1),
    "tkill": (200, 130, "signal", 1),
    "tgkill": (234, 131, "signal", 2),
    "rt_sigqueueinfo": (129, 138, "signal", 1),
    "rt_tgsigqueueinfo": (297, 240, "signal", 2),
    "pidfd_send_signal": (424, 424, "signal", 1, True),
}
CALLS: dict[int, tuple[Any, ...]] = {
    row[IS_ARM]: row[2:] for row in _ROWS.values() if row[IS_ARM] is not None
}

# These would go round the table. Programs do without them, as they must on an older kernel.
_ABSENT = {
    "io_uring_setup": (425, 425),
    "openat2": (437, 437),
    "open_by_handle_at": (304, 265),
    "chroot": (161, 51),
}
_NEWEST = 452
_IOCTL = 29 if IS_ARM else 16
_CHATTR = (0x40086602, 0x401C5820)  # these requests change a file that is only open for reading
_MACHINE = 0xC00000B7 if IS_ARM else 0xC000003E

_LOAD, _IF_EQUAL, _IF_ABOVE, _RETURN = 0x20, 0x15, 0x25, 0x06
_ALLOW, _STOP, _FAIL = 0x7FFF0000, 0x7FF00000, 0x50000


@cache
def seccomp_program() -> bytes:
    def step(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
        return struct.pack("HBBI", code, if_true, if_false, value)

    def when(test: int, value: int, *steps: bytes) -> bytes:
        body = b"".join(steps)
        return step(test, value, 0, len(body) // 8) + body

    def load_argument(index: int, half: int = 0) -> bytes:
        return step(_LOAD, 16 + 8 * index + 4 * half)

    allow, stop = step(_RETURN, _ALLOW), step(_RETURN, _STOP)
    absent, forbid = step(_RETURN, _FAIL | ENOSYS), step(_RETURN, _FAIL | EPERM)
    chattr = [when(_IF_EQUAL, request, forbid) for request in _CHATTR]
    no_address = when(_IF_EQUAL, 0, load_argument(4, half=1), when(_IF_EQUAL, 0, allow))
    calls = [
        step(_LOAD, 0),
        when(_IF_ABOVE, _NEWEST, absent),
        when(_IF_EQUAL, _IOCTL, load_argument(1), *chattr, allow),
        when(_IF_EQUAL, _ROWS["sendto"][IS_ARM], load_argument(4), no_address, stop),
        *(when(_IF_EQUAL, number, stop) for number in CALLS),
        *(when(_IF_EQUAL, numbers[IS_ARM], absent) for numbers in _ABSENT.values()),
        allow,
    ]
    return step(_LOAD, 4) + when(_IF_EQUAL, _MACHINE, *calls) + absent
