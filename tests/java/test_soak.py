"""Nothing grows in a long Java run, and two leaks that are planted are seen."""

import json

import pytest

from parity_tests.processes import java_build
from tests.support import java_command, run

MOST_BYTES_A_STEP = 16
# A fixed heap that is touched at the start, so that what grows is native memory.
HEAP = ["-Xms64m", "-Xmx64m", "-XX:+AlwaysPreTouch", "-XX:+UseSerialGC"]


def soak(kind, steps, folder):
    java, *rest = java_command("ampparity.benchmarks.Soak", *java_build.benchmarks_classpath())
    result = run(
        [java, *HEAP, "-Dorg.bytedeco.javacpp.maxPhysicalBytes=0", *rest, kind, steps, folder],
        folder,
    )
    assert result.returncode == 0, result.stderr
    print(kind, steps, result.stdout)
    grown = json.loads(result.stdout)
    assert grown["skips"] > steps / 20
    return grown


@pytest.mark.parametrize("kind", ["scaler", "training"])
def test_the_pointer_count_does_not_move(kind, tmp_path):
    assert soak(kind, 1000, tmp_path)["pointers"] == 0


def test_a_missing_scope_is_seen_in_the_count(tmp_path):
    assert soak("no-scope", 200, tmp_path)["pointers"] > 200


@pytest.mark.long
@pytest.mark.parametrize(("kind", "steps"), [("scaler", 1_000_000), ("training", 100_000)])
def test_memory_stays_flat(kind, steps, tmp_path):
    grown = soak(kind, steps, tmp_path)
    assert grown["pointers"] == 0
    assert grown["bytes_a_step"] < MOST_BYTES_A_STEP


@pytest.mark.long
def test_a_kept_graph_is_seen_in_memory_only(tmp_path):
    grown = soak("kept-graph", 5000, tmp_path)
    assert grown["pointers"] == 0
    assert grown["bytes_a_step"] > 10 * MOST_BYTES_A_STEP
