"""What takes minutes: full-size models, kills during saves, huge files, use as a dependency."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from parity_tests.processes.java_build import BINDINGS
from parity_tests.train.sides import Sides
from parity_tests.train.training import Training
from python_ref.checkpoint import load_weights, save_weights
from python_ref.workloads.settings import PRECISIONS, WORKLOADS, Settings
from tests.support import ROOT, copy_of_the_sources, edit, java_command, run

pytestmark = pytest.mark.long

# Saves without end; or loads a file, and saves it again with one more in its last value.
SAVER = """
import ampparity.training.Checkpoint;
import java.nio.file.*;
import org.bytedeco.pytorch.*;
import org.bytedeco.pytorch.global.torch;

public class Saver {
  public static void main(String[] arguments) throws Exception {
    org.bytedeco.pytorch.Module model = new org.bytedeco.pytorch.Module();
    Tensor weight = torch.ones(Long.parseLong(arguments[1]));
    model.register_parameter("weight", weight, false);
    Path file = Path.of(arguments[0]);
    Checkpoint.loadWeights(file, model);
    weight.select(0, -1).add_(new Scalar(1));
    do {
      Checkpoint.saveWeights(file, model);
      System.out.println(Files.readString(Path.of("/proc/self/status")).replace('\\n', ' '));
    } while (arguments.length > 2);
  }
}
"""


def model_of(size):
    return torch.nn.ParameterDict({"weight": torch.zeros(size)})


@pytest.fixture
def saver(tmp_path):
    (tmp_path / "Saver.java").write_text(SAVER)
    *java, classpath, _ = java_command()
    assert run(["javac", "-cp", classpath, "Saver.java"], tmp_path).returncode == 0
    return [*java, f"{classpath}{os.pathsep}{tmp_path}", "Saver"]


@pytest.fixture(scope="module")
def sides():
    with ExitStack() as stack:
        yield Sides(stack)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_5_steps_at_full_size_are_identical(sides, workload, precision):
    report = Training(sides, Settings(workload, precision, steps=5, size="full")).run()
    print(report.verdict)
    assert report.verdict.startswith("PARITY")
    assert len(report.skipped_steps) < 5


@pytest.mark.parametrize("language", ["java", "python"])
def test_50_kills_during_saves_lose_no_checkpoint(tmp_path, saver, language):
    model, file, mid_save = model_of(2**21), tmp_path / "saved/run", 0
    save_weights(file, model)
    for delay in random.Random(0).choices(range(60), k=50):
        if language == "java":
            process = subprocess.Popen(
                [*saver, file, str(2**21), "for ever"], stdout=subprocess.PIPE
            )
            pid = process.pid
            process.stdout.readline()
        elif (pid := os.fork()) == 0:
            try:
                while True:
                    save_weights(file, model)
            finally:
                os._exit(1)
        time.sleep(0.02 + delay / 1000)
        os.kill(pid, signal.SIGKILL)
        process.communicate() if language == "java" else os.waitpid(pid, 0)
        mid_save += len(list(file.parent.iterdir())) > 1
        load_weights(file, model)
    save_weights(file, model)
    print(json.dumps({"killed in mid-save": mid_save}))
    assert mid_save > 25
    assert list(file.parent.iterdir()) == [file]


def test_a_file_over_2_gb_crosses_both_ways_without_a_second_copy(tmp_path, saver):
    size = 2**29 + 2**24
    model, file = model_of(size), tmp_path / "huge"
    save_weights(file, model)
    result = run([*saver, file, size], tmp_path)
    assert result.returncode == 0, result.stderr
    assert int(re.search(r"VmHWM:\s*(\d+)", result.stdout)[1]) * 1024 < 1.5 * file.stat().st_size
    load_weights(file, model)
    file.unlink()
    assert (model["weight"][-1], model["weight"].count_nonzero()) == (1, 1)


@pytest.fixture(scope="module")
def installed_jars(tmp_path_factory):
    ours = copy_of_the_sources(tmp_path_factory.mktemp("ours"))
    built = run(["mvn", "-B", "-q", "install", "-DskipTests"], ours)
    assert built.returncode == 0, built.stdout
    for kind in ("sources", "javadoc"):
        assert len(list(ours.glob(f"java/*/target/*-{kind}.jar"))) >= 4


def test_a_separate_maven_project_checks_its_port_with_the_testkit(installed_jars, tmp_path):
    theirs = shutil.copytree(ROOT / "examples/maven_testkit", tmp_path / "theirs")
    result = run(["mvn", "-B", "test"], theirs)
    assert result.returncode == 0, result.stdout
    total, skipped = re.findall(r"Tests run: (\d+), .* Skipped: (\d+)", result.stdout)[-1]
    assert int(total) - int(skipped) > 100
    edit(theirs / "src/test/java/MyPort.java", ".backoffFactor(settings.backoffFactor())", "")
    result = run(["mvn", "-B", "test"], theirs)
    assert (result.returncode, "MyPort differs from torch" in result.stdout) == (1, True)


@pytest.mark.parametrize("binding", BINDINGS.values(), ids=BINDINGS)
def test_a_separate_maven_project_trains_with_the_installed_jars(installed_jars, tmp_path, binding):
    theirs = shutil.copytree(ROOT / "examples/maven_project", tmp_path / "theirs")
    runs = [run(["mvn", "-B", "-q", *binding, "compile", "exec:exec"], theirs) for _ in range(2)]
    assert [result.returncode for result in runs] == [0, 0], runs[0].stdout
    (first, start), *_, (last, end) = re.findall(
        r"step (\d+) loss (\S+)", runs[0].stdout + runs[1].stdout
    )
    assert (first, last) == ("1", "200")
    assert float(end) < float(start) / 10


@pytest.mark.parametrize(
    ("flag", "chosen", "other"),
    [
        ("-Djavacpp.platform=windows-x86_64", "windows-x86_64:2.10.0", "linux"),
        ("-Dtorch=2.13", "linux-x86_64:2.13.0", "1.5.13"),
    ],
)
def test_a_project_that_depends_on_ours_can_choose(installed_jars, flag, chosen, other):
    tree = run(["mvn", "-B", flag, "dependency:tree"], ROOT / "examples/maven_project").stdout
    assert f"pytorch:jar:{chosen}" in tree, tree
    assert not re.search(f"bytedeco:.*{other}", tree)


def test_the_recipe_ends_a_run_that_overflows_at_its_lowest_scale(tmp_path):
    source = shutil.copy(ROOT / "examples/maven_project/src/main/java/Recipes.java", tmp_path)
    edit(Path(source), "new Scalar(ACCUMULATE)", "new Scalar(1e-7)")
    result = run(java_command(source), tmp_path)
    assert (result.returncode, "TooManySkipsException" in result.stderr) == (1, True)
