"""A run shares nothing with the process that forks it, and does not outlive it."""

import atexit
import errno
import mmap
import multiprocessing
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack

import psutil
import pytest

from parity_tests.errors import CouldNotRun
from parity_tests.loop.sandbox import Sandbox, kernel, table
from parity_tests.loop.sandbox.kernel import handle_of
from tests.support import ROOT


def has_ended(pid):
    try:
        handle = handle_of(pid)
    except ProcessLookupError:
        return True
    with os.fdopen(handle) as ended:
        return bool(select.select([ended], [], [], 30)[0])


@pytest.mark.parametrize("is_confined", [True, False])
def test_inherited_files_and_memory(confined, tmp_path, is_confined):
    import torch

    def script():
        log.write(b" and the run's")
        nameless.write(b"!")
        named[:3] = anonymous[:3] = b"our"
        tensor.add_(1)
        os.write(ours.fileno(), b"x")
        os.write(pipe[1], b"x")
        return data.read(2), (tmp_path / "log").read_bytes(), (tmp_path / "mapped").read_bytes()

    for name in ("log", "data", "mapped"):
        (tmp_path / name).write_bytes(b"the user's")
    with ExitStack() as stack:
        log, data, mapped = (
            stack.enter_context((tmp_path / name).open(mode, buffering=0))
            for name, mode in [("log", "ab"), ("data", "rb"), ("mapped", "r+b")]
        )
        nameless = stack.enter_context(tempfile.TemporaryFile(buffering=0))
        named = stack.enter_context(mmap.mmap(mapped.fileno(), 0))
        anonymous = stack.enter_context(mmap.mmap(-1, 3))
        ours, theirs = map(stack.enter_context, socket.socketpair())
        stack.enter_context(select.epoll())  # it is no file, and must not stop the run
        pipe = os.pipe()
        for end in pipe:
            stack.callback(os.close, end)
        tensor = torch.zeros(1).share_memory_()
        data.read(4)
        if is_confined:
            assert confined(script) == (b"us", b"the user's and the run's", b"our user's")
        else:
            (child := multiprocessing.get_context("fork").Process(target=script)).start()
            child.join()
        unchanged = [
            (tmp_path / "log").read_bytes() == b"the user's",
            data.tell() == 4,
            os.fstat(nameless.fileno()).st_size == 0,
            named[:3] == b"the",
            anonymous[:3] == bytes(3),
            tensor.item() == 0,
            *(not select.select([end], [], [], 0)[0] for end in (theirs, pipe[0])),
        ]
    assert unchanged == [is_confined] * 8


@pytest.mark.parametrize(
    ("ending", "status"), [("return", 3), ("exit", 4), ("raise", 1), ("die", -signal.SIGTERM)]
)
def test_how_a_run_ends(sandbox, tmp_path, request, ending, status):
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # the run must not get it
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))

    def work():
        print("out", sys.stdin.read())
        print("err", file=sys.stderr)
        atexit._run_exitfuncs()
        if ending == "exit":
            sys.exit(4)
        if ending == "raise":
            raise KeyboardInterrupt
        if ending == "die":
            os.kill(os.getpid(), signal.SIGTERM)
        return 3

    handler = atexit.register((tmp_path / "handled").touch)
    with subprocess.Popen(["sh", "-c", "exit 7"]) as other, sandbox.start(work, tmp_path) as run:
        assert run.wait(60) == status
        assert other.wait() == 7
    atexit.unregister(handler)
    assert (tmp_path / "output").read_text().startswith("out \nerr\n")
    assert not (tmp_path / "handled").exists()


def test_a_daemon_ends_with_its_run(confined):
    def script():
        return int(subprocess.getoutput("setsid sleep 600 > /dev/null 2>&1 & echo $!"))

    assert has_ended(confined(script))


def test_nothing_is_left_if_we_are_killed(tmp_path):
    program = """if True:
        import os, pathlib, subprocess, sys, time
        from parity_tests.loop.sandbox import Sandbox

        def work():
            subprocess.run("echo > file; setsid sleep 600 &", shell=True)
            os.kill(os.getpid(), 19)

        with Sandbox() as sandbox, sandbox.start(work, pathlib.Path("mailbox")) as run:
            os.waitid(os.P_PID, run.pid, os.WSTOPPED)
            print(flush=True)
            time.sleep(600)
    """
    for name in ("temporary", "mailbox"):
        (tmp_path / name).mkdir()
    mark = {"TMPDIR": str(tmp_path / "temporary"), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, cwd=tmp_path, env=mark, stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        everyone = psutil.process_iter(["environ"])
        family = [p.pid for p in everyone if mark.items() <= (p.info["environ"] or {}).items()]
        caller.kill()
    assert len(family) == 4  # the caller, the keeper, the run and its daemon
    assert all(map(has_ended, family))
    assert {path.name for path in tmp_path.rglob("*")} == {"temporary", "mailbox", "output"}


def test_the_next_check_clears_up_after_a_killed_keeper(tmp_path, monkeypatch):
    def start_another():
        with Sandbox() as other, other.start(int, tmp_path / "mailbox") as run:
            assert run.wait(60) == 0

    def lose_the_keeper():
        with Sandbox() as sandbox, sandbox.start(signal.pause, tmp_path / "mailbox") as run:
            start_another()
            assert list(tmp_path.glob("temporary/*/*"))  # it is in use
            sandbox._keeper.kill()
            assert run.wait(60) == -signal.SIGKILL

    for name in ("temporary", "mailbox"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    with pytest.raises(CouldNotRun, match="keeper"):
        lose_the_keeper()
    assert list(tmp_path.glob("temporary/*/*"))
    start_another()
    assert not list(tmp_path.glob("temporary/*"))


def test_a_run_signals_only_its_own(confined):
    def script():
        own = subprocess.Popen(["sleep", "600"])
        own.terminate()
        subprocess.run(f"kill {users.pid}; kill -s TERM -- -{users.pid}", shell=True, check=False)
        with pytest.raises(PermissionError):
            signal.pidfd_send_signal(handle_of(users.pid), signal.SIGTERM)
        return own.wait()

    with subprocess.Popen(["sleep", "600"], start_new_session=True) as users:
        try:
            assert confined(script) == -signal.SIGTERM
        finally:
            users.kill()
    assert users.returncode == -signal.SIGKILL
    assert confined.refusals == [f"a signal to process {p}" for p in (users.pid, -users.pid)]


def test_workers_and_threads(confined, tmp_path):
    import torch

    def script():
        loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1)
        threads = [threading.Thread(target=(tmp_path / str(n)).touch) for n in range(20)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        tempfile.tempdir = str(tmp_path)  # so that the address of a socket gets long
        with multiprocessing.get_context("fork").Manager() as manager:
            return [b.tolist() for b in loader], manager.list([1])[0], len(list(tmp_path.glob("?")))

    assert confined(script) == ([[0, 1], [2, 3]], 1, 10)
    assert not list(tmp_path.iterdir())


def test_the_kernel_protects_even_without_the_tracer(confined, tmp_path, monkeypatch):
    def script():
        with pytest.raises(PermissionError):
            (tmp_path / "new").touch()

    monkeypatch.setattr(kernel, "filter_calls", lambda program: None)
    monkeypatch.setattr("parity_tests.loop.sandbox.inherited.separate", lambda keep: None)
    confined(script)
    assert not list(tmp_path.iterdir())


def absent(*_):
    raise OSError(errno.ENOSYS, "not here")


@pytest.mark.parametrize(
    ("name", "replacement", "cause"),
    [
        ("platform.machine", lambda: "riscv64", "this is Linux on riscv64"),
        (f"{kernel.__name__}.landlock_version", absent, "no Landlock"),
        (f"{table.__name__}.seccomp_program", absent, "confining a run failed.*not here"),
        (f"{kernel.__name__}.admit_tracer", lambda _: kernel.ptrace(0, 0), "may not trace"),
    ],
)
def test_nothing_runs_without_protection(tmp_path, monkeypatch, name, replacement, cause):
    monkeypatch.setattr(name, replacement)
    with pytest.raises(CouldNotRun, match=cause):  # noqa: SIM117
        with Sandbox() as sandbox, sandbox.start((tmp_path / "ran").touch, tmp_path):
            pass
    assert not (tmp_path / "ran").exists()
