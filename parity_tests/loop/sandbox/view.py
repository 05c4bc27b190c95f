"""This is the file system as one run sees it: the user's, with the run's changes laid over it.

Before the run changes a path we claim it, with the folders above it. From then on the truth about
that path is in a shadow tree. A claimed folder still takes its other entries from its origin, so a
claim costs the same in a folder of any size. Only to list such a folder do we fill its shadow with
an empty placeholder for each of them.

Paths are bytes, and the root is the empty path.
"""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EINVAL, ELOOP, ENOENT, ENOTDIR
from typing import NamedTuple

from parity_tests.loop.sandbox.kernel import error, libc

EXCHANGE = 2
_HERE = -100
_MOST_LINKS = 40


class Place(NamedTuple):
    path: bytes  # as the run knows it, without links
    actual: bytes  # what the kernel must be given for it
    origin: bytes | None  # what it stands for among the user's files
    is_direct: bool  # the way to it led through nothing that the run has changed
    is_outside: bool = False  # it is no part of the view, like /proc or the mailbox


class _Claim(NamedTuple):
    origin: bytes | None = None
    is_borrowed: bool = False  # the file was only moved, so its content is still at the origin


class View:
    def __init__(self, shadow: bytes, outside: set[bytes]) -> None:
        self._shadow = shadow
        self._outside = {b"/proc", b"/sys", b"/dev", *outside}
        self._hidden = outside  # so that a script that clears the temporary folder spares them
        self._claims = {b"": _Claim(b"")}
        self._moved: dict[bytes, bytes] = {}  # from an origin to its path
        self._filled: set[bytes] = set()
        self._folders: dict[bytes, Place] = {}  # a cache
        os.mkdir(shadow)
        _copy_status(b"/", shadow)

    def find(self, path: bytes, follow: bool = False, thread: int = 0, links: int = 0) -> Place:
        """Resolves an absolute path as the kernel would. Its last name need not exist."""
        if not path:
            return Place(b"", self._shadow, b"", True)
        parent, _, name = path.rpartition(b"/")
        folder = self._folder(parent, thread, links)
        if name in (b"", b"."):
            return folder
        if name == b"..":
            return _after(folder, self.find(folder.path.rpartition(b"/")[0]))
        place = self._entry(folder, name)
        if follow and (target := self._target(place, thread)) is not None:
            if links == _MOST_LINKS:
                raise error(ELOOP)
            target = target if target.startswith(b"/") else folder.path + b"/" + target
            return _after(place, self.find(target, True, thread, links + 1))
        return place

    def is_untouched(self, path: bytes) -> bool:
        """Returns True only if the path means what it means to the user. It is a quick `find`."""
        parent, _, name = path.rpartition(b"/")
        folder = self._folders.get(parent)
        if not (parent and folder and folder.actual == parent) or name == b"..":
            return False
        try:
            os.readlink(path)
        except OSError:
            return True
        return False

    def path_of(self, actual: bytes) -> bytes:
        """Returns the path by which the run knows what the kernel calls `actual`."""
        if self.is_in_shadow(actual):
            return actual[len(self._shadow) :] or b"/"
        above = actual
        while self._moved and above:
            if above in self._moved:
                return self._moved[above] + actual[len(above) :]
            above = above.rpartition(b"/")[0]
        return actual

    def is_in_shadow(self, actual: bytes) -> bool:
        return (actual + b"/").startswith(self._shadow + b"/")

    def claim(self, path: bytes, *, empty: bool = False, borrow: bool = False) -> bytes:
        """Returns where the run may change this path. A file is copied there, unless `empty`."""
        copy = self._shadow + path
        known = self._claims.get(path)
        if known and (borrow or not known.is_borrowed):
            return copy
        if (origin := known.origin if known else self.find(path).origin) is None:
            return copy
        with _unnoticed(self.claim(path.rpartition(b"/")[0])):
            self._claims[path] = _copy(origin, copy, empty, borrow)
        self._folders.clear()
        return copy

    def fill(self, place: Place) -> None:
        """Makes a claimed folder fit to be listed."""
        if not self.is_merged(place) or place.origin in self._filled:
            return
        assert place.origin is not None
        with _unnoticed(place.actual), os.scandir(place.origin + b"/") as entries:
            for entry in entries:
                path = place.path + b"/" + entry.name
                if path not in self._claims and path not in self._hidden:
                    with suppress(FileNotFoundError, FileExistsError):
                        _placeholder(entry, self._shadow + path)
        self._filled.add(place.origin)

    def is_merged(self, place: Place) -> bool:
        """Returns whether this is a folder of the user's that the run has claimed."""
        return place.origin is not None and place.actual != place.origin and not place.is_outside

    def remove(self, path: bytes, is_folder: bool) -> None:
        (os.rmdir if is_folder else os.unlink)(self._claim_to_replace(path))
        self._claims[path] = _Claim()
        self._folders.clear()

    def rename(self, old: bytes, new: bytes, flags: int, ending: bytes) -> None:
        source, target = self.claim(old, borrow=True), self._claim_to_replace(new)
        libc("renameat2", _HERE, source + ending, _HERE, target, flags)
        if not flags & EXCHANGE and os.path.lexists(source):
            return  # both are names of one file
        had_entries = os.path.isdir(target) or flags & EXCHANGE
        of_old, of_new = self._take(old, had_entries), self._take(new, had_entries)
        self._claims |= {new + rest: claim for rest, claim in of_old.items()}
        self._claims[old] = _Claim()
        if flags & EXCHANGE:
            self._claims |= {old + rest: claim for rest, claim in of_new.items()}
        if had_entries:
            self._moved = {c.origin: p for p, c in self._claims.items() if c.origin}
        elif origin := of_old[b""].origin:
            self._moved[origin] = new
        self._folders.clear()

    def _claim_to_replace(self, path: bytes) -> bytes:
        copy = self.claim(path, borrow=True)
        self.fill(self.find(path))  # so that the kernel knows whether a folder is empty
        return copy

    def _take(self, path: bytes, with_entries: int) -> dict[bytes, _Claim]:
        """Removes the claims of a path and of all below it, and returns them by what follows it."""
        below = [p for p in self._claims if p.startswith(path + b"/")] if with_entries else []
        return {p[len(path) :]: self._claims.pop(p, _Claim()) for p in [path, *below]}

    def _folder(self, path: bytes, thread: int, links: int) -> Place:
        if place := self._folders.get(path):
            return place
        place = self.find(path, True, thread, links)
        if not place.is_outside:
            if not stat.S_ISDIR(os.stat(place.actual).st_mode):
                raise error(ENOTDIR)
            if place.path == path:  # the way through a link may differ from thread to thread
                self._folders[path] = place
        return place

    def _entry(self, folder: Place, name: bytes) -> Place:
        path = folder.path + b"/" + name
        if path == self._shadow:  # the run can learn this path, as from a script's $0
            return Place(b"", self._shadow, b"", False)
        if path in self._outside or (folder.is_outside and path != b"/dev/shm"):
            return Place(path, path, path, folder.is_direct, is_outside=True)
        if claim := self._claims.get(path):
            origin = claim.origin
            actual = origin if origin and claim.is_borrowed else self._shadow + path
        else:
            origin = None if folder.origin is None else folder.origin + b"/" + name
            actual = origin or self._shadow + path
        return Place(path, actual, origin, folder.is_direct and origin == path)

    def _target(self, place: Place, thread: int) -> bytes | None:
        """Returns where a link leads, or None if this is no link that we can follow."""
        if place.path.startswith(b"/proc/"):
            return self._target_in_proc(place.path, thread)
        try:
            return os.readlink(place.actual)
        except OSError as problem:
            if problem.errno in (EINVAL, ENOENT):
                return None
            raise

    def _target_in_proc(self, path: bytes, thread: int) -> bytes | None:
        _, _, process, *rest = path.split(b"/")
        if not rest:
            return None
        if process in (b"self", b"thread-self"):
            path = b"/".join([b"/proc/%d" % thread, *rest])
        with suppress(OSError):
            if (target := os.readlink(path)).startswith(b"/") and os.stat(path).st_nlink:
                return self.path_of(target)
        return None  # a pipe or a deleted file has no path, and only the kernel can reach it


def _after(step: Place, place: Place) -> Place:
    return place if step.is_direct else place._replace(is_direct=False)


def _copy(origin: bytes, copy: bytes, empty: bool, borrow: bool) -> _Claim:
    """Makes the shadow of a user's entry, in the place of its placeholder if it has one."""
    try:
        mode = os.lstat(origin).st_mode
    except FileNotFoundError:
        return _Claim()
    if stat.S_ISDIR(mode):
        os.makedirs(copy, exist_ok=True)
        _copy_status(origin, copy)
        return _Claim(origin)
    with suppress(FileNotFoundError):
        os.unlink(copy)
    if stat.S_ISLNK(mode):
        os.symlink(os.readlink(origin), copy)
    else:
        os.mknod(copy, 0o600 | (stat.S_IFIFO if stat.S_ISFIFO(mode) else stat.S_IFREG))
        if borrow:
            return _Claim(origin, is_borrowed=True)
        if stat.S_ISREG(mode) and not empty:
            _copy_content(origin, copy)
    _copy_status(origin, copy)
    return _Claim()


def _copy_content(origin: bytes, copy: bytes) -> None:
    with open(origin, "rb") as source, open(copy, "wb") as target:
        try:
            while os.copy_file_range(source.fileno(), target.fileno(), 1 << 30):
                pass  # some file systems share the blocks, and copy nothing
        except (OSError, AttributeError):
            shutil.copyfileobj(source, target)


def _copy_status(origin: bytes, copy: bytes) -> None:
    with suppress(OSError):  # such as an attribute that only root may set
        shutil.copystat(origin, copy, follow_symlinks=False)
    status = os.lstat(origin)
    if not stat.S_ISLNK(status.st_mode):
        mode = stat.S_IMODE(status.st_mode)
        if status.st_uid != os.geteuid():  # we own the copy, which must give us no more rights
            rights = sum(right for right in (os.R_OK, os.W_OK, os.X_OK) if os.access(origin, right))
            mode = mode & ~stat.S_IRWXU | rights << 6
        os.chmod(copy, mode)


def _placeholder(entry: os.DirEntry[bytes], path: bytes) -> None:
    """Makes an empty entry of the same kind, since a listing tells the kinds too."""
    if entry.is_symlink():
        os.symlink(b".", path)
    elif entry.is_dir():
        os.mkdir(path)
    else:
        os.mknod(path, stat.S_IFREG if entry.is_file() else stat.S_IFIFO)


@contextmanager
def _unnoticed(folder: bytes) -> Iterator[None]:
    """Lets us write in a folder of the shadow, even a read-only one, and keeps its time."""
    before = os.stat(folder)
    os.chmod(folder, before.st_mode | stat.S_IRWXU)
    try:
        yield
    finally:
        os.chmod(folder, before.st_mode)
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
