"""Java's DataParallel gives the bits of torch's DDP, and its clipping those of torch's default."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors import deserialize

from parity_tests.processes.natives import wheel_libtorch
from tests.support import ROOT, java_command, run

PAST_A_BUCKET = 7_000_000  # floats, which are more than 25 MB


def trained(folder, groups):
    """Runs all groups at once. Each is LANGUAGES-MODE-WIDTH, with a J or a P for each rank."""
    jobs = {"J": [], "P": []}
    for group in groups:
        languages = group.partition("-")[0]
        for rank, language in enumerate(languages):
            jobs[language].append(f"{group}-{len(languages)}-{rank}")
    commands = (
        [*java_command(ROOT / "tests/java/ddp/Ranks.java"), wheel_libtorch(), *jobs["J"]],
        [sys.executable, ROOT / "tests/java/ddp/ranks.py", *jobs["P"]],
    )
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with ThreadPoolExecutor() as pool:
        java, python = pool.map(lambda c: run(c, folder, GLOO_SOCKET_IFNAME=loopback), commands)
    assert (java.returncode, python.returncode) == (0, 0), java.stderr + python.stderr
    return java.stderr


def tensors(file):
    return dict(deserialize(file.read_bytes()))


def ranks(folder, group):
    size = len(group.partition("-")[0])
    return [tensors(folder / f"{group}-{size}-{rank}") for rank in range(size)]


def differences(these, those):
    return {
        name
        for one, other in zip(these, those, strict=True)
        for name in one | other
        if one.get(name) != other.get(name)
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    groups = [f"{languages}-unused-100" for languages in ("PP", "JJ", "PPP", "JJJ", "PJJ")]
    groups += [
        f"{pair}-{mode}-100" for pair in ("PP", "JJ") for mode in ("default", "unsynchronized")
    ]
    (folder / "log").write_text(trained(folder, groups))
    return folder


@pytest.mark.parametrize("languages", ["JJ", "JJJ", "PJJ"])
def test_ranks_with_other_seeds_batch_norm_and_unused_parameters_equal_ddp(folder, languages):
    ours = ranks(folder, f"{languages}-unused-100")
    assert not differences(ours, ranks(folder, f"{'P' * len(languages)}-unused-100"))
    assert {"lone.grad", "unused.grad", "frozen.grad"} & ours[0].keys() == {"lone.grad"}
    # Only the last forward pass sets the ranks apart, as in DDP.
    assert differences(ours[:1], ours[1:2]) == {"memory", "norm.running_mean", "norm.running_var"}


def test_two_ranks_equal_ddp_with_its_default_options_too(folder):
    assert not differences(ranks(folder, "JJ-default-100"), ranks(folder, "PP-default-100"))


def test_equal_ranks_that_never_synchronize_are_ddp_without_buffers_and_are_told(folder):
    ours = ranks(folder, "JJ-unsynchronized-100")
    assert not differences(ours, ranks(folder, "PP-unsynchronized-100"))
    assert "kernel" in differences(ours, ranks(folder, "JJ-unused-100"))
    assert (folder / "log").read_text().count("Each rank keeps buffers of its own") == 2


def test_clipping_equals_torchs_default_also_with_several_dtypes(folder):
    java, python = (tensors(folder / f"clipped-in-{side}") for side in ("java", "python"))
    assert len(python) == 1300
    assert not differences([java], [python])


@pytest.mark.long
def test_more_ranks_equal_ddp_past_its_largest_bucket(tmp_path):
    torchs, *ours = (f"{group}-unused-{PAST_A_BUCKET}" for group in ("PPPP", "JJJJ", "JPJP"))
    trained(tmp_path, [torchs, *ours])
    for group in ours:
        assert not differences(ranks(tmp_path, group), ranks(tmp_path, torchs))
