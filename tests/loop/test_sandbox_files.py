"""A run sees the files that it would see without the sandbox, and the user's stay as they were."""

import errno
import mmap
import os
import random
import shutil
import sqlite3
import stat
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import pytest

from parity_tests.loop.sandbox import Sandbox

LONG_AGO = 1_000_000_000


def make_project(root):
    for name in ["out/old/a/b/c/d/e/f/deep", "out/last.pt", "out/best.pt", "data/x", "logs/1/log"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"the user's {name}")
    (root / "latest").symlink_to("out/last.pt")
    (root / "store").symlink_to(root / "data")
    with closing(sqlite3.connect(root / "runs.db")) as database, database:
        database.execute("create table runs as select 1 as id")
    for path in [root, *root.rglob("*")]:
        os.utime(path, (LONG_AGO, LONG_AGO), follow_symlinks=False)
    return root


def seen(root, exactly=False):
    """Returns all about a tree. Unless `exactly`, a copy with the same history gives the same."""
    found = {}
    for entry in os.scandir(root):
        status = entry.stat(follow_symlinks=False)
        kinds = entry.is_symlink(), entry.is_dir(follow_symlinks=False)
        facts = [kinds, status.st_mode, status.st_mtime <= LONG_AGO and status.st_mtime]
        if exactly:
            facts += [status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        with suppress(PermissionError):
            if entry.is_symlink():
                facts.append(os.readlink(entry).replace("/free/", "/user/"))
            else:
                facts.append(os.listxattr(entry))
                facts.append(seen(entry, exactly) if kinds[1] else Path(entry).read_bytes())
        found[entry.name] = facts
    return found


def compare(confined, folder, script, *arguments, make=make_project):
    """Runs a script in the sandbox on one tree and, as the control, without it on another."""

    def run(root):
        previous = Path.cwd()
        os.chdir(root)
        try:
            return script(root, *arguments), seen(root)
        finally:
            os.chdir(previous)

    user, free = make(folder / "user"), make(folder / "free")
    before, free_before = seen(user, exactly=True), seen(free)
    assert confined(run, user) == run(free)
    assert seen(user, exactly=True) == before
    assert seen(free) != free_before


def shell(command):
    return subprocess.run(command, shell=True, check=True, capture_output=True).stdout


def with_python(root):
    with Path("logs/1/log").open("a") as log:
        log.write("more")
    (root / "out/last.pt").replace("out/previous.pt")
    Path("latest").write_text("through a link that leads nowhere")
    os.link("out/best.pt", "out/linked.pt")
    with Path("out/linked.pt").open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:3] = b"our"
    os.truncate("store/x", 5)
    shutil.copytree("out", "backup")
    shutil.rmtree("out/old")
    Path("logs").rename("out/logs")
    Path("new").mkdir()
    os.chdir("new")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as nameless:
        Path(folder, "part").write_text("moved in")
        shutil.move(Path(folder, "part"), "whole")
        nameless.write(b"x")
    return str(Path.cwd().relative_to(root)), sorted(os.listdir("../out"))


def with_metadata(root):
    Path("out/last.pt").chmod(0o400)
    os.utime("out", (1, 1))
    os.setxattr("store/x", "user.note", b"ours")
    for name in ["out/best.pt", "logs"]:
        descriptor = os.open(name, os.O_RDONLY)
        os.fchmod(descriptor, 0o700)
        os.fchown(descriptor, -1, os.getegid())
        os.utime(descriptor, (2, 2))
        os.setxattr(descriptor, "user.one", b"1")
        os.setxattr(descriptor, "user.two", b"2")
        os.removexattr(descriptor, "user.one")
        os.close(descriptor)
    with Path("logs/1/log").open() as log:
        os.chmod(f"/proc/self/fd/{log.fileno()}", 0o600)
    os.utime("latest", (3, 3), follow_symlinks=False)


def with_children(root):
    return shell(
        f"""set -e
        mv out/last.pt {root}/out/1.pt; cp -p out/best.pt out/2.pt; ln -sf out/2.pt latest
        rm -r out/old; sed -i s/user/run/ store/x; find logs -name log -delete
        mkdir x; cd x; echo 'cat "$(dirname "$0")/../store/x"' > y; sed -i '1i #!/bin/sh' y
        chmod +x y; ./y; mv ../x ../z; basename "$(/bin/pwd)"; cp /bin/echo .; ./echo hello
        ls -R .. > /dev/stdout"""
    )


def with_native_code(root):
    import torch
    from safetensors.torch import load_file, save_file

    torch.save(torch.ones(2), "out/last.pt")
    save_file({"weight": torch.ones(2)}, root / "out/best.pt")
    with closing(sqlite3.connect("runs.db")) as database, database:
        database.execute("insert into runs values (2)")
        rows = database.execute("select * from runs").fetchall()
    loaded = torch.load("latest").tolist(), load_file("out/best.pt")["weight"].tolist()
    Path("out/last.pt").unlink()  # each save has a random id
    return rows, loaded


@pytest.mark.parametrize("script", [with_python, with_metadata, with_children, with_native_code])
def test_a_script_that_saves_rotates_and_deletes(confined, tmp_path, script):
    if script is with_native_code:
        import safetensors.torch  # noqa: F401 (once, and not in each fork)
    compare(confined, tmp_path, script)


def test_rights_hold_as_they_do_outside(confined, tmp_path):
    def make(root):
        make_project(root)
        for name, mode in [("out/best.pt", 0o444), ("data", 0o555)]:
            (root / name).chmod(mode)
        return root

    def script(root):
        commands = ["echo >> data/x", "echo > data/new", "rm -f data/x", "echo > out/best.pt"]
        return [subprocess.getstatusoutput(command) for command in commands]

    compare(confined, tmp_path, script, make=make)


def make_small_tree(root):
    for name in ["a/a/a", "a/b", "b/a", "b/c/b", "c"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    (root / "a/c").symlink_to(root / "b")
    (root / "b/b").symlink_to(root / "a/b")
    for path in root.rglob("*"):
        os.utime(path, (LONG_AGO, LONG_AGO), follow_symlinks=False)
    return root


def at_random(root, seed):
    """No path goes up and no link leads out, so that the control stays in its own tree."""
    draw = random.Random(seed)

    def path():
        relative = "/".join(draw.choices("abcd", [3, 3, 2, 1], k=draw.choice([1, 1, 2, 2, 3])))
        return draw.choice(["", "", "./", f"{root}/"]) + relative + draw.choice([""] * 9 + ["/"])

    def write(flags):
        descriptor = os.open(path().rstrip("/"), flags)
        try:
            return os.write(descriptor, draw.randbytes(2))
        finally:
            os.close(descriptor)

    def from_folder():
        descriptor, new = os.open(path(), os.O_DIRECTORY), path()
        try:
            with suppress(OSError):
                os.rename(path(), new)
            os.mkdir("d", dir_fd=descriptor)
        finally:
            os.close(descriptor)

    operations = [
        lambda: write(os.O_WRONLY | os.O_CREAT | os.O_TRUNC),
        lambda: write(os.O_WRONLY | os.O_CREAT | os.O_EXCL),
        lambda: write(os.O_WRONLY | os.O_APPEND),
        lambda: write(os.O_RDWR | os.O_NOFOLLOW),
        lambda: os.mkdir(path()),
        lambda: os.mkdir(path()),
        lambda: os.rmdir(path()),
        lambda: os.unlink(path()),
        lambda: os.rename(path(), path()),
        lambda: os.rename(path(), path()),
        lambda: os.link(path(), path()),
        lambda: os.symlink(path().rstrip("/"), path()),
        lambda: os.truncate(path(), 1),
        lambda: os.chmod(path(), draw.choice([0o700, 0o750])),
        lambda: os.utime(path(), (5, 5)),
        lambda: shutil.rmtree(path()) if draw.random() < 0.3 else None,
        lambda: sorted(os.listdir(path())),
        lambda: Path(path()).read_bytes(),
        lambda: stat.S_IFMT(os.lstat(path()).st_mode),
        lambda: os.path.samefile(path(), path()),
        lambda: os.path.relpath(os.path.realpath(path()), root),
        lambda: os.chdir(path() if draw.random() < 0.3 else root),
        lambda: os.path.relpath(os.getcwd(), root),
        from_folder,
    ]
    results = []
    for _ in range(200):
        index = draw.randrange(len(operations))
        try:
            results.append((index, operations[index]()))
        except OSError as problem:
            results.append((index, errno.errorcode.get(problem.errno)))
    return results


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 60), marks=pytest.mark.long)])
def test_random_operations(confined, tmp_path, seeds):
    for seed in seeds:
        compare(confined, tmp_path / str(seed), at_random, seed, make=make_small_tree)


def test_each_run_starts_afresh_and_leaves_nothing(tmp_path, monkeypatch):
    def work():
        (tmp_path / "folder").mkdir()  # it would fail if the last run's were still there
        (tmp_path / "folder/file").touch()
        (tmp_path / "folder").chmod(0)
        return 0

    for name in ("temporary", "mailbox"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    with Sandbox() as sandbox:
        for _ in range(2):
            with sandbox.start(work, tmp_path / "mailbox") as run:
                assert run.wait(60) == 0
                assert list(tmp_path.glob("temporary/*/*"))
            assert not list(tmp_path.glob("temporary/*/*"))
    assert not list(tmp_path.glob("temporary/*"))


def test_data_that_is_read_or_moved_is_not_copied(confined, tmp_path):
    def script():
        (tmp_path / "out/new").touch()
        (tmp_path / "out/last.pt").rename(tmp_path / "data/moved")
        (tmp_path / "data").rename(tmp_path / "other")
        return [
            (tmp_path / name).stat().st_ino for name in ("out/best.pt", "other/moved", "other/x")
        ]

    make_project(tmp_path)
    originals = [(tmp_path / n).stat().st_ino for n in ("out/best.pt", "out/last.pt", "data/x")]
    assert confined(script) == originals
