"""What users have kept from earlier releases works unchanged. The copies are in released/."""

import hashlib
import json

import pytest

from parity_tests import Case
from parity_tests.cases import CASES
from parity_tests.protocol import wire
from parity_tests.reports.replay import read_replay
from tests.planted.trials import SHORT, causes, searched
from tests.support import RELEASED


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
