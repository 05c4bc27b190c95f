"""A fault planted in our own sources turns `pytest parity_tests` red, and names the right subject."""

# ruff: noqa: E501
import re
import sys

import pytest

from tests.support import ROOT, copy_of_the_sources, edit, run

JAVA = "java/amp/src/main/java/ampparity/amp"
SPECIFICATION = "python_ref/state"
FAULTS = {
    "java-floors-the-scale": (f"{JAVA}/Schedule.java", "(float) (scale * backoffFactor)", "Math.max(1, (float) (scale * backoffFactor))"),
    "java-has-float-factors": (f"{JAVA}/Schedule.java", "(float) (scale * growthFactor)", "(float) scale * (float) growthFactor"),
    "java-grows-past-the-interval": (f"{JAVA}/Schedule.java", "++growthTracker == growthInterval", "++growthTracker >= growthInterval"),
    "java-unscales-one-group": (f"{JAVA}/Target.java", "count = groups.size()", "count = 1"),
    "java-clears-at-every-exit": (f"{JAVA}/Autocast.java", "decrement_nesting() == 0", "decrement_nesting() >= 0"),
    "reference-grows-to-infinity": (f"{SPECIFICATION}/schedules.py", "grown = self._times(at.scale, at.growth_factor)", "return Move(self._times(at.scale, at.growth_factor))"),
    "reference-has-one-flag": (f"{SPECIFICATION}/scaler.py", "in self.optimizers.values()", "in [*self.optimizers.values()][-1:]"),
    "reference-reports-a-disabled-scale": (f"{SPECIFICATION}/scaler.py", "return changed(self, scale=1.0)", "return self"),
    "reference-divides": ("python_ref/_grad_scaler.py", "gradient.mul_(factor)", "gradient.div_(torch.tensor(factor).double().reciprocal().float())"),
    "reference-forgets-the-cache-flag": (f"{SPECIFICATION}/autocast.py", "self.modes[region.device], self.cache_enabled)", "self.modes[region.device], region.cache_enabled)"),
}  # fmt: skip


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS)
def test_the_suite_goes_red(fault, tmp_path):
    file, old, new = FAULTS[fault]
    edit(copy_of_the_sources(tmp_path) / file, old, new)
    command = [sys.executable, "-m", "pytest", "parity_tests/test_cases.py", "--tb=no"]
    result = run(command, tmp_path, PYTHONPATH=tmp_path)
    print(result.stdout)
    accused = re.findall(r"^(\w+) differs from torch \S+ after call (\d+)", result.stdout, re.M)
    assert result.returncode == 1
    assert {subject.lower() for subject, _ in accused} == {fault.partition("-")[0]}
    assert min(int(calls) for _, calls in accused) <= 8


SCOPE = "try (PointerScope scope = new PointerScope()) {"
SCOPES = [
    (file.name, found.start())
    for file in sorted((ROOT / JAVA).glob("*.java"))
    # The check's cases of memory have no guard and only float32, so JUnit counts these pointers.
    if file.name not in ("Guard.java", "Unscaler.java")
    for found in re.finditer(r"new PointerScope\(", file.read_text())
]


@pytest.mark.long
@pytest.mark.parametrize(("name", "position"), SCOPES)
def test_the_suite_goes_red_without_any_one_pointer_scope(name, position, tmp_path):
    file = copy_of_the_sources(tmp_path) / JAVA / name
    text = file.read_text()
    start = text.rindex("try (", 0, position)
    assert text.startswith(SCOPE, start)
    file.write_text(
        text[:start] + "try (java.io.StringReader none = null) {" + text[start + len(SCOPE) :]
    )
    command = [sys.executable, "-m", "pytest", "parity_tests/test_cases.py", "-k", "memory"]
    result = run(command, tmp_path, PYTHONPATH=tmp_path)
    assert result.returncode == 1, result.stdout
    assert re.search(r"Java leaks|The port leaves", result.stdout)
