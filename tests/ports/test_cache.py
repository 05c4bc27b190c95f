"""The cache makes a second check quick, and can never change a verdict."""

import os
import shutil

import pytest

from parity_tests import Port, check
from parity_tests.cases import CASES
from parity_tests.ports.subjects.subject import Subject
from parity_tests.processes import launches
from parity_tests.processes.cache import Cache
from tests.support import bare_port, copy_of_the_sources, run


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "amp-parity/results"


@pytest.fixture
def one_oracle():
    """Here each check has its own oracle and cache."""


def test_a_second_check_starts_nothing_but_the_port(monkeypatch):
    arguments = {"cases": [CASES["scale-has-no-floor"]], "examples": 5}
    first = check(Port.command(bare_port()), **arguments)
    start = Subject.start
    monkeypatch.setattr(Subject, "start", lambda self: self.launch.is_ours or start(self))
    monkeypatch.setattr("parity_tests.ports.search.parts.Part.programs", None)
    assert check(Port.command(bare_port()), **arguments).text() == first.text()
    assert first.compared > 10


def test_a_damaged_or_misplaced_entry_is_no_entry(entries):
    cache = Cache(["echo", "same"])
    cache.put(b"other", b"another value")
    (other,) = entries.iterdir()
    cache.put(b"key", b"value")
    (file,) = set(entries.iterdir()) - {other}
    assert cache.get(b"key") == Cache(["echo", "same"]).get(b"key") == b"value"
    assert Cache(["echo", "changed"]).get(b"key") is None
    good = file.read_bytes()
    for damaged in (b"", good[:-1], good[:-1] + b"f", other.read_bytes()):
        file.write_bytes(damaged)
        assert cache.get(b"key") is None


def test_without_a_fingerprint_or_a_folder_nothing_is_kept(entries):
    Cache(["false"]).put(b"key", b"value")
    assert Cache(["false"]).get(b"key") is None
    shutil.rmtree(entries)
    entries.touch()
    (cache := Cache(["true"])).put(b"key", b"value")
    assert cache.get(b"key") is None


def test_the_fingerprint_follows_all_that_can_change_an_answer(tmp_path):
    copy = copy_of_the_sources(tmp_path)
    seen = set()

    def is_new(**environment):
        result = run(
            launches.module("ports.drivers.fingerprint"), tmp_path, PYTHONPATH=copy, **environment
        )
        assert result.returncode == 0, result.stderr
        return result.stdout not in seen and not seen.add(result.stdout)

    assert (is_new(), is_new(), is_new(UNRELATED=1)) == (True, False, False)
    assert is_new(PYTHONOPTIMIZE=1)
    assert is_new(ATEN_CPU_CAPABILITY="default")
    for name in ("torch/__init__.py", "torch/lib/libtorch_cpu.so", "sitecustomize.py"):
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_text("1")
        assert is_new(), name
    for file in (copy / "torch/__init__.py", copy / "parity_tests/ports/search/values.py"):
        times = file.stat()
        file.write_text(file.read_text().replace("1", "2"))
        os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert is_new(), file
