"""No public signature of a released wheel has changed. It carries the Java sources too."""

import os
import re
import shutil
import zipfile
from xml.etree import ElementTree

import griffe
import pytest

from parity_tests.processes import java_build
from tests.support import ROOT, edit, run

JAVAC = ["javac", "-J-XX:TieredStopAtLevel=1", "-proc:none"]
PUBLIC_MODULES = ["python_ref", "python_ref.checkpoint", "parity_tests"]
PUBLIC_JAVA = "ampparity.amp;ampparity.training;ampparity.bridge.AmpPort*;ampparity.testkit"


@pytest.fixture(params=sorted(ROOT.glob("tests/released/*/*.whl")), ids=lambda w: w.parent.name)
def released(request, tmp_path):
    with zipfile.ZipFile(request.param) as wheel:
        wheel.extractall(tmp_path / "released")
    return tmp_path / "released"


def exports(folder):
    loader = griffe.GriffeLoader(search_paths=[folder], allow_inspection=False)
    for package in ("python_ref", "parity_tests"):
        loader.load(package, try_relative_path=False)
    modules = [loader.modules_collection[name] for name in PUBLIC_MODULES]
    for module in modules:
        for name, member in module.members.items():
            member.public = name in (module.exports or ())
    return modules


def python_breaks(released):
    pairs = zip(exports(released), exports(ROOT), strict=True)
    return [
        found.explain(griffe.ExplanationStyle.MARKDOWN)
        for pair in pairs
        for found in griffe.find_breaking_changes(*pair)
    ]


def test_python_has_kept_its_signatures(released):
    assert python_breaks(released) == []
    edit(
        released / "python_ref/_grad_scaler.py", "def was_skipped(self,", "def was_skipped(self, x,"
    )
    assert "was_skipped(x)" in "".join(python_breaks(released)), "the control"


def test_java_has_kept_its_signatures(released, tmp_path):
    fetch = ["mvn", "-B", "-q", "-N", "dependency:copy@japicmp", f"-DoutputDirectory={tmp_path}"]
    assert (fetched := run(fetch, ROOT)).returncode == 0, fetched.stdout
    (japicmp,) = tmp_path.glob("japicmp*.jar")
    ours = [jar for jar in java_build.classpath() if "javacpp-amp" in jar]
    needed = os.pathsep.join(jar for jar in java_build.classpath() if jar not in ours)
    sources = released / "parity_tests/maven/java"
    shutil.rmtree(sources / "benchmarks")

    def compared():
        javac = [*JAVAC, "-cp", needed, "-d", "old"]
        assert run([*javac, *sources.rglob("*.java")], tmp_path).returncode == 0
        shutil.make_archive(tmp_path / "old", "zip", tmp_path / "old")
        return run(
            [
                "java", "-XX:TieredStopAtLevel=1", "-jar", japicmp, "--old", "old.zip",
                "--new", ";".join(ours), "--old-classpath", needed, "--new-classpath", needed,
                "--include", PUBLIC_JAVA, "--only-incompatible",
                "--exclude", "ampparity.amp.Target$*",  # members of a private interface
                "--error-on-binary-incompatibility", "--error-on-source-incompatibility",
            ],
            tmp_path,
        )  # fmt: skip

    result = compared()
    assert result.returncode == 0, result.stdout + result.stderr
    (scaler,) = sources.rglob("GradScaler.java")
    edit(scaler, "class GradScaler {", "class GradScaler { public void gone() {}")
    result = compared()
    assert (result.returncode, "gone()" in result.stdout) == (1, True), "the control"


def test_java_compiles_against_the_newer_binding(tmp_path):
    """`make test-all` also runs it there, which needs its natives and its torch."""
    pom = ElementTree.parse(ROOT / "pom.xml")
    javacpp = pom.findtext("{*}profiles//{*}javacpp.version")
    artifact = f"-Dartifact=org.bytedeco:pytorch:{max(java_build.BINDINGS)}-{javacpp}"
    fetch = ["mvn", "-B", "-q", "-N", "dependency:copy", artifact, f"-DoutputDirectory={tmp_path}"]
    assert (fetched := run(fetch, ROOT)).returncode == 0, fetched.stdout
    others = (jar for jar in java_build.classpath() if not re.search("/pytorch-|javacpp-amp", jar))
    needed = os.pathsep.join([f"{tmp_path}/*", *others])
    result = run(
        [*JAVAC, "-cp", needed, "-d", ".", *ROOT.glob("java/*/src/main/**/*.java")], tmp_path
    )
    assert result.returncode == 0, result.stderr
