"""Each kind of call on a path is turned here into a call on the run's view."""

import os
import stat
import struct
from collections.abc import Callable
from errno import EACCES, EBADF, EEXIST, EINVAL, ENOENT, ENOTDIR, ENXIO, EPERM, ERANGE, EXDEV
from typing import NamedTuple

from parity_tests.loop.sandbox.call import Call
from parity_tests.loop.sandbox.kernel import error
from parity_tests.loop.sandbox.view import Place, View

HERE = -100
NO_FOLLOW, IS_FOLDER, FOLLOW, EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000

# A run may write to the devices whose paths begin so.
DEVICES = (
    "/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/ptmx",
    "/dev/pts", "/dev/nvidia", "/dev/dri", "/dev/kfd", "/dev/dxg", "/dev/infiniband", "/dev/gdrdrv",
)  # fmt: skip


class Name(NamedTuple):
    """This says which arguments of a call name a file."""

    path: int | None
    folder: int | None = None  # the descriptor that the path starts from
    flags: int | None = None  # they may hold NO_FOLLOW, FOLLOW and EMPTY_PATH
    follows: bool = True


class Found(NamedTuple):
    place: Place
    ending: bytes = b""  # a slash or a dot at the end of a path means something to the kernel
    is_descriptor: bool = False


class Files:
    def __init__(self, view: View, mailbox: bytes, refuse: Callable[[str], None]) -> None:
        self._view = view
        self._mailbox = mailbox
        self._refuse = refuse

    def read(self, call: Call, name: Name) -> None:
        self._lead(call, name, self._find(call, name))

    def status(self, call: Call, name: Name, result: int, is_statx: bool = False) -> None:
        """A claimed folder keeps its device and inode, or `rm -r` would think it was swapped."""
        if path := _path(call, name):
            if self._view.is_untouched(path):
                return
        elif not self._view.is_in_shadow(_opened(call, _folder(call, name))):
            return
        found = self._find(call, name)
        self._lead(call, name, found)
        if self._view.is_merged(found.place):
            origin = os.stat(found.place.origin or b"/")

            def keep_identity() -> None:
                if is_statx:
                    device = os.major(origin.st_dev), os.minor(origin.st_dev)
                    call.write(call[result] + 32, struct.pack("Q", origin.st_ino))
                    call.write(call[result] + 136, struct.pack("II", *device))
                else:
                    call.write(call[result], struct.pack("QQ", origin.st_dev, origin.st_ino))

            call.on_success = keep_identity

    def open(self, call: Call, name: Name, flags: int | None) -> None:
        mode = os.O_CREAT | os.O_WRONLY | os.O_TRUNC if flags is None else call[flags]
        writes = mode & (os.O_ACCMODE | os.O_TRUNC)
        only_reads = not (writes or mode & os.O_CREAT)
        if only_reads and self._view.is_untouched(_path(call, name) or b""):
            return
        is_new = mode & os.O_CREAT and mode & os.O_EXCL
        found = self._find(call, name._replace(follows=not (is_new or mode & os.O_NOFOLLOW)))
        place = found.place
        if mode & os.O_PATH:
            self._lead(call, name, found)
        elif only_reads:
            self._view.fill(place)
            self._lead(call, name, found)
        elif place.is_outside:
            if place.path == b"/dev/tty":
                raise error(ENXIO)  # a run has no terminal
            if not os.fsdecode(place.path).startswith((*DEVICES, "/proc/self/", "/proc/thread-")):
                self._only_in_mailbox(place)
            self._lead(call, name, found)
        elif mode & os.O_TMPFILE == os.O_TMPFILE or not os.path.lexists(place.actual):
            self._claim(call, name, found)
        elif is_new or not writes or found.ending or mode & os.O_DIRECTORY:
            self._lead(call, name, found)  # such a call changes nothing that exists
        else:
            self._check_writable(place)
            self._claim(call, name, found, empty=bool(mode & os.O_TRUNC))

    def create(self, call: Call, name: Name) -> None:
        found = self._find(call, name, is_entry=True)
        if os.path.lexists(found.place.actual):
            raise error(EEXIST)
        self._claim(call, name, found)

    def link(self, call: Call, old: Name, new: Name) -> None:
        found = self._find(call, old)
        if not (found.is_descriptor or found.place.path.startswith(b"/proc/")):
            os.lstat(found.place.actual + found.ending)
            self._claim(call, old, found)
        self.create(call, new)

    def change(self, call: Call, name: Name, by_path: tuple[int, str] | None = None) -> None:
        """Serves a change of mode, owner, times, attributes or length.

        Landlock knows none of the first four, and they need no descriptor that is open for writing.
        A call on a descriptor of the user's file becomes `by_path`: a number, and a letter for each
        argument, which is the folder (f), the path (p), a zero or the index of an old argument.
        """
        found = self._find(call, name)
        place = found.place
        if place.is_outside and place.path.startswith(b"/proc/") and b"/fd/" in place.path:
            return  # it is a pipe, a socket or a deleted file
        if not found.is_descriptor:
            os.lstat(place.actual)
            self._claim(call, name, found)
        elif place.is_outside:
            self._only_in_mailbox(place)
        elif not self._view.is_in_shadow(place.actual):
            copy = self._view.claim(place.path)
            if by_path and (name.path is None or not call[name.path]):
                values: dict[str, int | bytes] = {"f": HERE, "p": copy, "0": 0}
                number, letters = by_path
                call.become(number, *[values[a] if a in values else call[int(a)] for a in letters])
            else:
                call[name.path or 0] = copy

    def remove(self, call: Call, name: Name, is_folder: bool = False) -> None:
        found = self._find(call, name, is_entry=True)
        if found.place.is_outside:
            self._claim(call, name, found)
            return
        is_folder |= name.flags is not None and bool(call[name.flags] & IS_FOLDER)
        _check_ending(found)
        if found.ending and not stat.S_ISDIR(os.lstat(found.place.actual).st_mode):
            raise error(ENOTDIR)
        self._view.remove(found.place.path, is_folder)
        call.answer(0)

    def rename(self, call: Call, old: Name, new: Name, flags: int | None = None) -> None:
        source, target = (self._find(call, name, is_entry=True) for name in (old, new))
        if source.place.is_outside != target.place.is_outside:
            raise error(EXDEV)
        if source.place.is_outside:
            self._claim(call, old, source)
            self._claim(call, new, target)
            return
        _check_ending(source)
        _check_ending(target)
        how = 0 if flags is None else call.integer(flags)
        self._view.rename(source.place.path, target.place.path, how, source.ending or target.ending)
        call.answer(0)

    def read_link(self, call: Call, name: Name, result: int) -> None:
        found = self._find(call, name)
        path = found.place.path
        if path.startswith(b"/proc/") and path.count(b"/") > 2:
            own = path.replace(b"/proc/self/", b"/proc/%d/" % call.thread, 1)
            target = self._view.path_of(os.readlink(own))[: call[result + 1]]
            call.write(call[result], target)
            call.answer(len(target))
        else:
            self._lead(call, name, found)

    def working_folder(self, call: Call) -> None:
        path = self._view.path_of(_opened(call, HERE))
        os.stat(self._view.find(path).actual)  # it may have been deleted
        if len(path) >= call[1]:
            raise error(ERANGE)
        call.write(call[0], path + b"\0")
        call.answer(len(path) + 1)

    def locate(self, call: Call, path: bytes, follow: bool, folder: int = HERE) -> Place:
        """Returns what a path means to the thread that makes this call."""
        if path.startswith(b"/"):
            return self._view.find(path, follow, call.thread)
        if not (actual := _opened(call, folder)).startswith(b"/"):
            raise error(ENOTDIR)
        start = self._view.path_of(actual)
        place = self._view.find(start.rstrip(b"/") + b"/" + path, follow, call.thread)
        return place if start == actual else place._replace(is_direct=False)

    def is_in_mailbox(self, place: Place) -> bool:
        return (place.path + b"/").startswith(self._mailbox + b"/")

    def _find(self, call: Call, name: Name, is_entry: bool = False) -> Found:
        """With `is_entry` the call is about a name in a folder, so even `link/` is not followed."""
        folder, path = _folder(call, name), _path(call, name)
        flags = 0 if name.flags is None else call[name.flags]
        if not path:
            if path is not None and not flags & EMPTY_PATH:
                raise error(ENOENT)
            return Found(self._described(call, folder), is_descriptor=True)
        bare = path.rstrip(b"/") or b"/"
        is_dot = bare.rpartition(b"/")[2] in (b".", b"..")
        ending = b"/." if is_dot else b"/" if bare != path else b""
        follow = bool(ending or flags & FOLLOW or (name.follows and not flags & NO_FOLLOW))
        return Found(self.locate(call, bare, follow and not is_entry, folder), ending)

    def _described(self, call: Call, descriptor: int) -> Place:
        actual = _opened(call, descriptor)
        link = _link(call, descriptor)
        if not actual.startswith(b"/") or (actual.endswith(b")") and not os.stat(link).st_nlink):
            return Place(link, link, link, True, is_outside=True)
        return self._view.find(self._view.path_of(actual))._replace(actual=actual)

    def _lead(self, call: Call, name: Name, found: Found) -> None:
        place = found.place
        if not (found.is_descriptor or (place.is_direct and place.actual == place.path)):
            call[name.path or 0] = place.actual + found.ending

    def _claim(self, call: Call, name: Name, found: Found, empty: bool = False) -> None:
        if found.place.is_outside:
            self._only_in_mailbox(found.place)
            self._lead(call, name, found)
        else:
            call[name.path or 0] = self._view.claim(found.place.path, empty=empty) + found.ending

    def _check_writable(self, place: Place) -> None:
        if self._view.is_in_shadow(place.actual):
            return
        mode = os.lstat(place.actual).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)):
            self._refuse(f"a write to {os.fsdecode(place.path)}")  # some program reads this pipe
            raise error(EACCES)
        if stat.S_ISREG(mode) and not os.access(place.actual, os.W_OK):
            raise error(EACCES)

    def _only_in_mailbox(self, place: Place) -> None:
        if not self.is_in_mailbox(place):
            self._refuse(f"a write to {os.fsdecode(place.path)}")
            raise error(EPERM)


def _folder(call: Call, name: Name) -> int:
    return HERE if name.folder is None else call.integer(name.folder)


def _path(call: Call, name: Name) -> bytes | None:
    return call.string(name.path) if name.path is not None and call[name.path] else None


def _link(call: Call, descriptor: int) -> bytes:
    return b"/proc/%d/%s" % (call.thread, b"cwd" if descriptor == HERE else b"fd/%d" % descriptor)


def _opened(call: Call, descriptor: int) -> bytes:
    try:
        return os.readlink(_link(call, descriptor))
    except FileNotFoundError:
        raise error(EBADF) from None


def _check_ending(found: Found) -> None:
    if found.ending == b"/.":
        raise error(EINVAL)
