"""What users have kept from earlier releases works unchanged. The copies are in released/."""

import hashlib
import json
import re
import shutil

import pytest

import python_ref
from parity_tests import Case
from parity_tests.cases import CASES
from parity_tests.protocol import wire
from parity_tests.reports.replay import read_replay
from parity_tests.runs.traces import Traces
from python_ref.workloads.settings import Settings
from python_ref.workloads.trainer import Trainer
from tests.planted.trials import SHORT, causes, searched
from tests.support import RELEASED, java_command, run
from tests.test_train_commands import weights


def test_a_released_case_keeps_its_name_and_program_and_a_new_one_says_so():
    first = {name: case.program for name, case in CASES.items() if case.edition == 1}
    digests = {name: hashlib.sha256(wire.encode(p)).hexdigest()[:16] for name, p in first.items()}
    assert digests == json.loads((RELEASED / "cases.json").read_text())


@pytest.mark.parametrize("file", sorted(RELEASED.glob("known/*")), ids=lambda file: file.stem)
def test_a_version_1_list_stays_green_and_is_told_to_pin(plant, file):
    report = searched(plant, file.stem.replace("-", " "), cases=SHORT, known=file)
    report.require_parity()
    assert "not pinned, so they can change unseen: pin them with --write-known" in report.verdict


def test_a_version_1_list_hides_no_new_fault(plant):
    known = RELEASED / "known/zeroes-skipped-gradients.txt"
    report = plant("zeroes skipped gradients", "floor at 1", keyword="floor", known=known)
    assert causes(report) == ["scale-has-no-floor"]


def test_replay_files_still_show_their_faults(plant):
    cases = [Case(file.stem, read_replay(file)) for file in RELEASED.glob("replays/*")]
    assert plant(cases=cases)
    report = plant("floor at 1", "misses NaN", "clears at every exit", cases=cases)
    assert [outcome.status for outcome in report.outcomes] == ["failed"] * len(cases)
    assert len(cases) >= 3


@pytest.mark.parametrize("file", sorted(RELEASED.glob("checkpoints/*")), ids=lambda file: file.stem)
def test_a_checkpoint_opens_whole_and_resumes_in_both_languages(file, tmp_path):
    Trainer(Settings("optimizers", resume=str(file)), python_ref).save(str(tmp_path / "again"))
    assert weights(tmp_path / "again") == weights(file)
    result = run(
        [*java_command(), "optimizers", "--precision=fp16", "--steps=11", "--resume", file],
        tmp_path,
    )
    assert re.findall(r"^step (\d+)", result.stdout, re.M) == ["11"], result.stdout + result.stderr


def test_traces_of_version_1_are_still_compared(tmp_path):
    folder = RELEASED.with_name("version-1")
    shutil.copy(folder / "trace.jsonl", copy := tmp_path / "copy")
    assert Traces(folder / "trace.jsonl", copy).exit_status == 0
    found = Traces(folder / "trace.jsonl", folder / "other-rate.jsonl")
    assert (found.divergence.step, "learning rates" in found.divergence.cause) == (1, True)
