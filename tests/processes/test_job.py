"""A job gives a result or a refusal. If it breaks down, the error says how and where."""

import pytest

from parity_tests.errors import CouldNotRun
from parity_tests.processes import launches
from parity_tests.processes.job import start_job

CHILD = """
import os, time
from parity_tests.processes.user_code import load_function

def main(channel):
    class Calls:
        def run(self, target):
            return load_function(target)()

        def stop(self, how):
            channel.report("in step 3", "progress")
            print("last words")
            time.sleep(600) if how == "hang" else os._exit(7)

    channel.serve_calls(Calls())
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours/calls.py").write_text(CHILD)
    monkeypatch.chdir(tmp_path)
    command = launches.module("processes", "calls")
    with start_job("The job", command, {"PYTHONPATH": str(tmp_path / "ours")}) as job:
        yield job


def test_a_users_function_is_loaded_or_refused_with_the_cause(job, tmp_path):
    modules = {
        "noisy": """print('{"id": 0, "result": 1}')\nimport sys\ndef f(): return sys.argv""",
        "lacking": "import not_there",
        "broken": "def f(: pass",
        "leaving": "raise SystemExit(0)",
    }
    for name, source in modules.items():
        (tmp_path / f"{name}.py").write_text(source)
    for target, words in {
        "lacking:f": "No module named 'not_there'. Modules are looked for",
        "broken:f": "(?s)Importing broken failed.*SyntaxError",
        "leaving:f": "SystemExit: 0",
        "noisy:g": "noisy has no function named g",
        "noisy": "takes MODULE:FUNCTION",
        "noisy.py:f": "takes a module's name",
    }.items():
        with pytest.raises(CouldNotRun, match=words):
            job.call("run", target)
    assert job.call("run", "noisy:f") == ["noisy"]


@pytest.mark.parametrize(
    ("how", "words"),
    [("hang", "hung for 1 s."), ("exit", "exited with status 7.")],
)
def test_a_breakdown_is_named_with_the_last_output(job, how, words):
    assert job.call("run", "os:getpid")  # it has started
    job.ask("stop", how)
    progress = []
    with pytest.raises(CouldNotRun, match=f"(?s)^The job {words}\n.*last words"):
        job.receive(1, progress.append)
    assert progress == ["in step 3"]
