"""A Java rank and a Python rank under torchrun, in two network namespaces with one link."""

import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from parity_tests.processes.natives import wheel_libtorch
from tests.support import ROOT, amp_parity, eventually, java_command
from tests.train.test_train_commands import weights

pytestmark = pytest.mark.long
TIMEOUT = 20


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def started(stack, command, **options):
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), text=True, **options))
    stack.callback(process.terminate)  # which torchrun passes on to its rank
    return process


def inside(machine):
    return ["nsenter", f"--target={machine}", "--user", "--net", "--preserve-credentials"]


def ip(machine, words):
    subprocess.run([*inside(machine), "ip", *words.split()], check=True)


@pytest.fixture
def machines(stack):
    """The ids of two processes that each hold a namespace. It takes no privilege."""

    def holder(*command):
        process = psutil.Process(started(stack, [*command, "--net", "sleep", "3600"]).pid)
        eventually(lambda: process.name() == "sleep")
        return process.pid

    first = holder("unshare", "--user", "--map-root-user")
    second = holder(*inside(first), "unshare")
    ip(first, f"link add name cable type veth peer name cable netns {second}")
    for number, machine in enumerate((first, second), 1):
        for words in (
            f"address add 192.0.2.{number}/24 dev cable",
            "link set cable up",
            "link set lo up",
        ):
            ip(machine, words)
    return first, second


def ranks(stack, machines, folder, steps):
    java = [*java_command(), "mlp", "--precision=fp16", f"--steps={steps}", "--checkpoint=run"]
    java += ["--threads=1", f"--timeout={TIMEOUT}", f"--libtorch={wheel_libtorch()}"]
    commands = [["--no-python", *java], [ROOT / "tests/train/python_rank.py", steps]]
    torchrun = ["env", "GLOO_SOCKET_IFNAME=cable", Path(sys.executable).with_name("torchrun")]
    torchrun += ["--nnodes=2", "--master-addr=192.0.2.1", "--master-port=29500"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": folder}
    return [
        started(stack, [*inside(machine), *torchrun, f"--node-rank={rank}", *command], **streams)
        for rank, (machine, command) in enumerate(zip(machines, commands, strict=True))
    ]


def test_they_end_identical_to_the_run_on_loopback(stack, machines, tmp_path):
    for rank in ranks(stack, machines, tmp_path, 60):
        _, errors = rank.communicate(timeout=300)
        assert rank.returncode == 0, errors
    result = amp_parity("train", "mlp", "--ranks=2", "--steps=60", "--checkpoint=one", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    apart, together = weights(tmp_path / "run"), weights(tmp_path / "one")
    assert "rank.1.random.cpu" in apart
    assert apart == together


def test_a_cut_link_is_an_error_within_the_timeout(stack, machines, tmp_path):
    java, python = ranks(stack, machines, tmp_path, 10**6)
    next(line for line in java.stdout if line.startswith("step 12 "))
    ip(machines[0], "link set cable down")
    cut = time.monotonic()
    said = next(line for line in java.stderr if "Rank 0" in line)
    assert time.monotonic() - cut < 2 * TIMEOUT
    assert "Rank 0 lost another rank. Restart all ranks from the last checkpoint" in said
    assert next(line for line in python.stderr if "Timed out" in line)
