"""amp-parity works outside the checkout. These download packages, so they are long."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support import ROOT, run

pytestmark = pytest.mark.long
UV = Path(sys.executable).with_name("uv")
PINNED = ("--constraint", ROOT / "constraints.txt")


def installed(folder, *requirements):
    environment = folder / "vénv with spaces"
    for command in (
        ["venv", "--python", sys.executable, environment],
        ["pip", "install", "--python", environment / "bin/python", *requirements],
    ):
        result = run([UV, *command], folder)
        assert result.returncode == 0, result.stderr
    return environment


def files_in(folder):
    return {path for path in folder.rglob("*") if "__pycache__" not in path.parts}


def test_two_first_runs_at_once_from_a_wheel_write_only_to_the_cache(tmp_path, monkeypatch):
    assert run([UV, "build", "--wheel", "--out-dir", tmp_path, ROOT], tmp_path).returncode == 0
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    environment = installed(tmp_path, wheel, *PINNED)
    before = files_in(environment)
    (work := tmp_path / "work").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caché of mine"))
    command = [environment / "bin/amp-parity", "check", "--examples", "10"]
    runs = [subprocess.Popen(command, cwd=work) for _ in range(2)]
    assert [process.wait() for process in runs] == [0, 0]
    assert files_in(environment) == before
    assert files_in(work) == set()
    theirs = shutil.copytree(ROOT / "examples/own_tests", tmp_path / "theirs")
    tested = run([environment / "bin/pytest"], theirs)
    assert "2 passed" in tested.stdout, tested.stdout


def test_from_a_git_url_with_the_newest_torch(tmp_path):
    environment = installed(tmp_path, f"git+{ROOT.as_uri()}")
    result = run([environment / "bin/amp-parity", "check"], tmp_path)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    is_2_10 = bool(re.search(r"with torch 2\.10\.", result.stdout))
    assert ("without the rules that changed after torch 2.10" in result.stdout) != is_2_10


def test_with_the_lowest_versions_that_we_allow(tmp_path):
    allowed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    environment = installed(tmp_path, ROOT, *(line.replace(">=", "==") for line in allowed))
    files = ["--json", "r.json", "--html", "r.html"]
    for command in (
        ["amp-parity", "--help"],
        ["amp-parity", "check", "--level", "CORE", "--examples", "20", "--junit", "r.xml", *files],
        ["amp-parity", "train", "MLP", "--steps", "10", "--checkpoint", "run", *files],
        ["pytest", "--pyargs", "parity_tests", "-k", "floor or test_reference"],
    ):
        result = run([environment / "bin" / command[0], *command[1:]], tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr
