"""Whole scripts with the idioms of real ones, checked as they are."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from parity_tests import CouldNotRun
from parity_tests.loop import subject
from parity_tests.loop.check import apply_laws
from tests.support import AMP_PARITY, ROOT, amp_parity, edit, eventually

SCRIPTS = ROOT / "tests/loop/scripts"
EXAMPLE = ROOT / "examples/training_script/train.py"
long = pytest.mark.long


def check(file, *arguments, **options):
    """It forks this process, which spares an import of torch."""
    loop = subject.Loop(file.name, subject.script(str(file), arguments), True, **options)
    return apply_laws(loop, lambda progress: None)


def line_with(file, mark):
    (number,) = (n for n, line in enumerate(file.read_text().splitlines(), 1) if mark in line)
    return f"{file}:{number}"


@pytest.fixture
def script(tmp_path, monkeypatch):
    """It is in a folder with the results of an earlier run, and keeps its backups outside."""
    for name in ("project/logs/events", "project/last.pt", "project/config.json", "backups/0.pt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("a week of training")
    monkeypatch.chdir(tmp_path / "project")
    return shutil.copy(SCRIPTS / "cuda_script.py", tmp_path / "project/train.py")


def files_in(folder):
    return {p: (p.is_file() and p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*")}


def test_a_cuda_script_passes_and_changes_no_file(script, tmp_path):
    before = files_in(tmp_path)
    report = check(script, "--backups", str(tmp_path / "backups"))
    report.require_parity()
    assert (report.notes, report.dtypes) == ([], ["float16"])
    assert "not CUDA's bits" in report.verdict
    assert files_in(tmp_path) == before


@long
def test_a_thread_that_the_script_leaves_running_is_waited_for(script):
    script.write_text(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "from tests.loop.loops.faulty import clips_scaled_gradients\n"
        "ThreadPoolExecutor().submit(clips_scaled_gradients)"
    )
    assert [fault.cause for fault in check(script).faults] == ["scaled-gradients-are-changed"]


@long
def test_an_interrupted_check_leaves_nothing_in_the_temporary_folder(script, tmp_path):
    script.write_text("import time; open('large', 'w').close(); time.sleep(600)")
    (temporary := tmp_path / "temporary").mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen([*AMP_PARITY, "loop", script], env=environment) as runner:
        eventually(lambda: list(temporary.rglob("large")))
        runner.terminate()
    assert (runner.returncode, list(temporary.glob("amp-*"))) == (2, [])


@long
def test_in_bfloat16_it_gets_a_verdict_too(script):
    assert (
        check(script, "--dtype", "bfloat16").headline().startswith("PASSED: train.py trains in b")
    )


@long
def test_the_command_names_the_line_and_writes_every_report(script, tmp_path):
    edit(script, "scaler.unscale_(optimizer)  # unscales", "pass")
    edit(script, "# clips", "# clips <script>")
    flags = ["--json", "r.json", "--junit", "r.xml", "--html", "r.html", "--steps", 5]
    theirs = ["--steps", 4, "--json", "config.json"]
    result = amp_parity("loop", *flags, "train.py", *theirs, cwd=script.parent)
    assert result.returncode == 1, result.stderr
    assert ("Run 1: as written" in result.stderr, "PASSED" in result.stdout) == (True, False)
    report = json.loads((script.parent / "r.json").read_text())
    assert [fault["line"] for fault in report["faults"]] == [line_with(script, "# clips")]
    assert [point["step"] for point in report["history"]] == [1, 2, 3, 4, 5]
    (failure,) = ElementTree.parse(script.parent / "r.xml").iter("failure")
    assert "scaled-gradients-are-changed" in failure.get("message")
    page = (script.parent / "r.html").read_text()
    assert ("# clips &lt;script&gt;" in page, 'alt="The scale and the skips' in page) == (
        True,
        True,
    )
    assert (script.parent / "config.json").read_text() == "a week of training"

    allow = ["--allow", "scaled-gradients-are-changed", "--junit", "r.xml", "--html", "r.html"]
    result = amp_parity("loop", *allow, "-m", "train", *theirs, cwd=script.parent)
    assert result.returncode == 0, result.stdout + result.stderr
    suite = ElementTree.parse(script.parent / "r.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "skipped", "failures")] == ["2", "1", "0"]
    assert 'alt="The modules with the largest' in (script.parent / "r.html").read_text()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("print('no data here'); raise SystemExit(3)", "(?s)raised SystemExit: 3.*no data here"),
        ("import os; os.abort()", "killed by signal 6"),
        pytest.param("while True: pass", r"hung for 1 s .*train\.py:1", marks=long),
    ],
)
def test_a_script_that_breaks_down_gets_no_verdict_but_the_cause(script, source, words):
    script.write_text(source)
    with pytest.raises(CouldNotRun, match=words):
        check(script, timeout=1)


@long
@pytest.mark.parametrize("ending", ["raise KeyError", "import time; time.sleep(600)"])
def test_nor_does_one_that_breaks_down_after_it_has_trained(script, ending):
    script.write_text(f"{script.read_text()}\n{ending}")
    with pytest.raises(CouldNotRun, match=r"raised KeyError|hung for 5 s after step"):
        check(script, timeout=5)


@long
@pytest.mark.parametrize("way", ["right", "drops-together", "exits", "bfloat16"])
def test_ranks_that_stay_together_pass(way):
    report = check(SCRIPTS / "ranks.py", way, ranks=2)
    report.require_parity()
    assert "2 ranks, of which rank 1 alone" in report.verdict


@pytest.mark.parametrize(
    ("way", "options", "cause", "marks"),
    [
        ("looks-before-it-sums", {"ranks": 2}, "ranks-part", ["# looks"]),
        pytest.param("drops-alone", {"ranks": 2}, "ranks-hang", ["# rank 0 waits"], marks=long),
        pytest.param("drops-alone", {"ranks": 2, "steps": 3}, "ranks-hang", [], marks=long),
        pytest.param("waits-alone", {"ranks": 2}, "ranks-hang", ["0 waits", "1 waits"], marks=long),
        pytest.param("inf-alone", {"ranks": 2}, "ranks-hang", ["# rank 0 waits"], marks=long),
        pytest.param("bfloat16-steps-alone", {"ranks": 2}, "ranks-part", ["# steps"], marks=long),
        pytest.param("looks-before-it-sums", {}, "ranks-part", ["# looks"], marks=long),
    ],
    ids=[
        "part",
        "drop",
        "drop before the stop",
        "deadlock",
        "inf",
        "step",
        "spawned by the script",
    ],
)
def test_ranks_that_do_not_fail_with_the_place_of_each(way, options, cause, marks):
    report = check(file := SCRIPTS / "ranks.py", way, **options)
    assert [fault.cause for fault in report.faults] == [cause], report.text()
    for mark in marks:
        assert line_with(file, mark) in f"{report.faults[0].line} {report.faults[0].seen}"


@long
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_example_passes(dtype):
    check(EXAMPLE, "--dtype", dtype).require_parity()


@pytest.mark.cuda
def test_a_real_gpu_is_used_where_there_is_one(tmp_path):
    result = amp_parity("loop", script := shutil.copy(EXAMPLE, tmp_path), cwd=tmp_path)
    assert (result.returncode, "stand-in" in result.stdout) == (0, False), result.stderr
    edit(Path(script), "scaler.unscale_(optimizer)", "pass")
    assert "clip_grad_norm_" in amp_parity("loop", script, cwd=tmp_path).stdout
