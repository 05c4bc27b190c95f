"""Data-parallel runs, on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import psutil
import pytest
from safetensors.numpy import load_file

from parity_tests.export.command import start_source
from parity_tests.train.sides import Sides, kinds_of_ranks
from parity_tests.train.training import Training
from parity_tests.train.user_model import UserModel
from python_ref.workloads.settings import Settings
from tests.support import amp_parity, java_command, run
from tests.train.test_train_commands import weights


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def rank_environment(rank, ranks, port):
    """What torchrun sets. Gloo takes a list of interfaces too."""
    names = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME"
    return dict(zip(names, map(str, (rank, ranks, "127.0.0.1", port, "lo,lo")), strict=True))


@pytest.mark.long
@pytest.mark.parametrize("workload", ["mlp", "transformer"])
def test_java_python_and_mixed_pairs_end_identical(tmp_path, workload):
    files = ("--save", ".", "--json", "run.json")
    result = amp_parity("train", workload, "--ranks=2", "--steps=150", *files, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    torch, *others = (
        weights(tmp_path / f"{side}.safetensors")
        for side in ("torch", "reference", "java", "mixed")
    )
    assert others == [torch] * 3
    report = json.loads((tmp_path / "run.json").read_text())
    assert report["skipped_steps"]
    assert report["steps_where_only_some_ranks_overflowed"] > 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (3, Settings("gan", accumulate=2, clip=0.5, init_scale=2.0**18)),
        (2, Settings("parity_tests.export.sample:build", clip=1.0, init_scale=2.0**17)),
    ],
    ids=["three ranks that accumulate", "an exported model"],
)
def test_ranks_with_batch_norm_equal_ddp_and_keep_no_pointers(size, settings):
    with ExitStack() as stack:
        settings, model = replace(settings, steps=20), None
        if settings.is_users_model:
            model = UserModel(settings, start_source(stack), stack, size)
        report = Training(Sides(stack, kinds_of_ranks(size)), settings, model).run()
    assert report.verdict.startswith("PARITY"), report.verdict
    assert report.skipped_steps
    for side in ("java", "mixed"):
        assert len({point.pointers for point in report.sides[side].history[10:]}) == 1


@pytest.mark.long
def test_each_rank_resumes_with_its_own_random_state_and_buffers(tmp_path):
    def ended(**settings):
        with ExitStack() as stack:
            given = Settings("gan", dropout=0.2, init_scale=64.0, **settings)
            (training := Training(Sides(stack, kinds_of_ranks(2)), given)).run().require_parity()
            training.save_checkpoint(tmp_path / "last", "mixed")
            children = psutil.Process().children(recursive=True)
            ours = [end for child in children for end in child.net_connections()]
        assert {end.laddr.ip for end in ours if end.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        return weights(tmp_path / "last")

    whole = ended(steps=8)
    assert any(whole[key] != whole[key.removeprefix("rank.1.")] for key in whole)
    ended(steps=5)
    assert ended(steps=8, resume=str(tmp_path / "last")) == whole
    alone = amp_parity("train", "gan", "--steps=12", "--resume=last", cwd=tmp_path)
    assert alone.returncode == 2
    assert "the number of ranks was 2, not 1" in alone.stderr


def start_ranks(stack, folder, port, *arguments):
    ranks = []
    for rank in range(2):
        process = subprocess.Popen(
            [*java_command(), "mlp", "--threads=1", "--timeout=20", *arguments],
            cwd=folder,
            env=os.environ | rank_environment(rank, 2, port),
            stdout=subprocess.DEVNULL if rank else subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        ranks.append(stack.enter_context(process))
        stack.callback(process.kill)
    return ranks


@pytest.mark.parametrize(
    "ending", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)]
)
@pytest.mark.long
def test_when_a_rank_is_lost_the_other_stops_and_the_checkpoint_resumes(tmp_path, ending):
    first_port, second_port = free_ports(2)
    with ExitStack() as stack:
        survivor, lost = start_ranks(
            stack,
            tmp_path,
            first_port,
            "--steps=1000000",
            "--checkpoint=run",
            "--checkpoint-every=5",
        )
        next(line for line in survivor.stdout if line.startswith("step 12 "))
        socket.create_connection(("127.0.0.1", first_port)).close()  # rank 0's store still serves
        lost.send_signal(ending)
        _, errors = survivor.communicate(timeout=60)
        assert survivor.returncode == 2
        assert "Rank 0 lost another rank. Restart all ranks from the last checkpoint" in errors
        saved = int(load_file(tmp_path / "run")["progress.step"].item())
        resumed = start_ranks(stack, tmp_path, second_port, f"--steps={saved + 1}", "--resume=run")
        steps = re.findall(r"^step (\d+)", resumed[0].communicate(timeout=60)[0], re.M)
        assert (steps, saved % 5) == ([str(saved + 1)], 0)
        assert [rank.wait(60) for rank in resumed] == [0, 0]


@pytest.mark.long
@pytest.mark.parametrize("interfaces", ["lo", ""])
def test_torchrun_launches_the_java_command(tmp_path, interfaces):
    (port,) = free_ports(1)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "--no-python",
    ]
    result = run(
        [*torchrun, *java_command(), "mlp", "--steps=5"], tmp_path, GLOO_SOCKET_IFNAME=interfaces
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("ms per step") == 2
