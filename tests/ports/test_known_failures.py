"""A known failure is pinned: it passes as it is, and in no other form."""

from dataclasses import replace

import pytest

from parity_tests import KnownFailures, Port, check
from parity_tests.cases import CASES
from parity_tests.cases.case import EDITION
from tests.ports.planted.regressions import REGRESSIONS
from tests.ports.planted.switch import FAULTS
from tests.ports.planted.trials import SHORT, causes, searched
from tests.support import bare_port

FLOOR = CASES["scale-has-no-floor"]


@pytest.fixture
def stored(tmp_path):
    def through_a_file(known):
        known.write(tmp_path / "known.txt")
        return KnownFailures.read(tmp_path / "known.txt")

    return through_a_file


@pytest.mark.parametrize(("name", "change"), REGRESSIONS, ids=lambda x: getattr(x, "name", x))
def test_a_regression_inside_a_pinned_case_is_red(plant, stored, name, change):
    cases = [CASES[n] for n in (FAULTS[name].case, "nan-skips-the-step", "each-overflow-backs-off")]
    known = stored(plant(name, cases=cases).pinned)
    listed = [CASES[listed] for listed in known.entries]
    plant(name, cases=listed, known=known).require_parity()
    report = plant(change.name, name, cases=listed, known=known)
    assert report.exit_status == 1
    assert {tuple(fault.shortest.columns[:2]) for fault in report.faults} == {("torch", "pinned")}


def test_the_file_reads_well_and_a_change_shows_both_values(plant, tmp_path):
    plant("floor at 1", cases=[FLOOR, CASES["pytorch-157436"]]).pinned.write(file := tmp_path / "k")
    assert file.read_text().startswith(
        f"version: 2\nedition: {EDITION}\n\n"
        "scale-has-no-floor: breaks torch's rule: The scale has no lower bound.\n"
        "    call 4: scale, state.scale = 1.0  # not 0.5, after update()\n\n"
        "pytorch-157436: breaks torch's rule: The scale has no lower bound.\n"
        "    calls 69-801: scale, state.scale = 1.0  # not 0.5, after update()\n"
    )
    assert len(file.read_text().splitlines()) < 15
    changed = plant("then NaN", cases=[FLOOR], known=file).faults[0].shortest
    assert changed.table()[1] == ["scale", "0.5", "1.0 (0x3f800000)", "nan"]


def test_the_search_passes_over_a_known_cause_says_so_and_finds_a_new_one(plant, stored):
    known = stored(plant("floor at 1", cases=SHORT).pinned)
    assert searched(plant, "floor at 1").exit_status == 1
    report = searched(plant, "floor at 1", known=known)
    report.require_parity()
    assert "compared only up to a known difference" in report.verdict
    assert "not pinned" not in report.verdict
    report = searched(plant, "floor at 1", "takes a second step", known=known)
    assert "second-step" in causes(report)


def test_what_only_the_search_finds_is_pinned_with_its_program(plant, stored):
    known = stored(searched(plant, "floor at 1").pinned)
    assert list(known.entries) == ["found-scale-has-no-floor"]
    searched(plant, "floor at 1", known=known).require_parity()
    assert causes(searched(plant, "then NaN", known=known)) == ["pinned-scale-at-update"]


def test_a_later_case_may_fail_for_a_listed_difference_and_for_no_other(plant, monkeypatch):
    known = plant("floor at 1", cases=[FLOOR]).pinned
    later = [CASES["scale-has-no-small-floor"], CASES["nan-skips-the-step"]]
    assert plant("floor at 1", cases=later, known=known).exit_status == 1
    for case in later:
        monkeypatch.setattr(case, "edition", EDITION + 1)
    report = plant("floor at 1", cases=later, known=known)
    report.require_parity()
    assert "1 not pinned" in report.verdict
    report = plant("floor at 1", "misses NaN", cases=later, known=known)
    assert causes(report) == ["nan-skips-the-step"]


def test_pinning_again_keeps_reasons_comments_and_cases_that_did_not_run(plant, tmp_path):
    (file := tmp_path / "known.txt").write_text(
        "# First\nsecond-step: we allow it\n# Mended\nregions-nest: old\n"
        "scale-has-no-floor: clamped\n# Last\n"
    )
    cases = [CASES["scale-has-no-small-floor"]]
    plant("floor at 1", cases=cases, known=file, level="core").pinned.write(file)
    assert [line for line in file.read_text().splitlines()[2:] if line[:1].strip()] == [
        "# First", "second-step: we allow it", "# Mended", "scale-has-no-floor: clamped",
        "scale-has-no-small-floor: clamped", "# Last",
    ]  # fmt: skip


def test_a_pinned_case_that_passes_or_can_no_longer_run_is_red(plant):
    known = plant("floor at 1", cases=[FLOOR]).pinned
    assert "but passes. Take it off the list" in plant(cases=[FLOOR], known=known).text()
    moved = replace(known, entries={"load-takes-all-five": known.entries[FLOOR.name]})
    report = check(Port.command(bare_port()), cases=[FLOOR], known=moved)
    assert (report.exit_status, report.remarks) == (
        1,
        ["load-takes-all-five is pinned, but is now not offered: state."],
    )
