"""Builds the Java sources into a cache folder keyed by their hash, so they are never stale."""

import hashlib
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from filelock import FileLock

from parity_tests.errors import CouldNotRun
from parity_tests.processes import family
from parity_tests.processes.cache import cache_folder

_PACKAGE = Path(__file__).parent.parent
# By the version of libtorch: what makes Maven take that binding.
BINDINGS: dict[str, list[str]] = {"2.10.0": [], "2.13.0": ["-Dtorch=2.13"]}
_OLDEST_JDK = 17
_BUILD_SECONDS = 1800  # a first build downloads about 150 MB


def source_root() -> Path:
    """Inside an installed wheel, or else the checkout."""
    return _PACKAGE / "maven" if (_PACKAGE / "maven").is_dir() else _PACKAGE.parent


@cache
def java_home() -> Path:
    fix = f"Install JDK {_OLDEST_JDK} or later, and put it on PATH or point JAVA_HOME at it."
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=str(Path(home, "bin")) if home else None)
    if java is None:
        raise CouldNotRun(
            f"There is no JDK {f'in JAVA_HOME, {home}' if home else 'on PATH'}. {fix}"
        )
    settings = family.run(
        [java, "-XX:-UsePerfData", "-XshowSettings:properties", "-version"]
    ).stderr
    found = dict(
        re.findall(r"^\s*(java\.home|java\.specification\.version) = (.*)$", settings, re.M)
    )
    if len(found) < 2 or not Path(found["java.home"], "bin", "javac").exists():
        raise CouldNotRun(f"{java} is not part of a working JDK. {fix}")
    if float(version := found["java.specification.version"]) < _OLDEST_JDK:
        raise CouldNotRun(f"{java} is Java {version}, which is too old. {fix}")
    return Path(found["java.home"])


def installed_torch() -> str:
    return importlib.metadata.version("torch").partition("+")[0]


def binding_for(theirs: Sequence[str] = ()) -> str:
    """The one that a user's classpath has, or else the nearest to the installed torch."""
    brought = (v for v in BINDINGS for jar in theirs if Path(jar).name.startswith(f"pytorch-{v}-"))
    return next(brought, None) or (min if installed_torch().startswith("2.10.") else max)(BINDINGS)


def classpath(device: str = "cpu", binding: str | None = None) -> list[str]:
    """Our jars and their dependencies, built first if need be."""
    profiles = [*BINDINGS[binding or binding_for()], *["-Pcuda"] * (device == "cuda")]
    root = source_root()
    sources = sorted(
        path.relative_to(root)
        for pattern in ("pom.xml", "java/*/pom.xml", "java/*/src/main/**/*")
        for path in root.glob(pattern)
        if path.is_file()
    )
    digest = hashlib.sha256(f"{_platform()} {profiles}".encode())
    for source in sources:
        digest.update(
            f"{source}\0".encode() + hashlib.sha256((root / source).read_bytes()).digest()
        )
    built = cache_folder() / "java" / digest.hexdigest()[:16]
    try:
        built.parent.mkdir(parents=True, exist_ok=True)
        # One lock for all builds, since they also share Maven's repository.
        with FileLock(built.parent / "lock"):
            if not _entries(built):
                _build(root, sources, built, profiles)
    except OSError as error:
        raise CouldNotRun(
            f"Cannot build the Java port in {built.parent}: {error}. "
            "Make room there, or point XDG_CACHE_HOME at a folder that you can write to."
        ) from None
    return _entries(built)


def _entries(built: Path) -> list[str]:
    """Empty unless the build is there, and all that it needs."""
    if not built.is_dir():
        return []
    dependencies = (built / "dependencies").read_text(encoding="utf-8").splitlines()
    entries = [*map(str, sorted(built.glob("*.jar"))), *dependencies]
    return entries if all(Path(entry).exists() for entry in entries) else []


def _build(root: Path, sources: list[Path], built: Path, profiles: list[str]) -> None:
    work = built.with_name("work")
    shutil.rmtree(work, ignore_errors=True)
    for source in sources:
        (work / source).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(root / source, work / source)
    _run_maven(work, root, profiles)
    result = work / "result"
    result.mkdir()
    for jar in work.glob("java/*/target/*.jar"):
        jar.rename(result / jar.name)
    lists = (path.read_text(encoding="utf-8") for path in sorted(work.glob("java/*/target/needs")))
    needed = dict.fromkeys(entry for text in lists for entry in text.split(os.pathsep))
    foreign = [
        entry for entry in needed if not Path(entry).resolve().is_relative_to(work.resolve())
    ]
    (result / "dependencies").write_text("\n".join(foreign), encoding="utf-8")
    shutil.rmtree(built, ignore_errors=True)
    result.rename(built)
    shutil.rmtree(work)


def _run_maven(work: Path, root: Path, profiles: list[str]) -> None:
    environment = {**os.environ, "JAVA_HOME": str(java_home())}
    environment["MAVEN_OPTS"] = (
        f"-XX:-UsePerfData -XX:TieredStopAtLevel=1 {os.getenv('MAVEN_OPTS', '')}"
    )
    maven = shutil.which("mvn")
    if maven is None:
        raise CouldNotRun(
            "There is no Maven on PATH. Install Maven 3.8 or later, so that mvn runs."
        )
    size = "600 MB" if "-Pcuda" in profiles else "150 MB"
    print(f"Building the Java port with Maven (the first build downloads {size})", file=sys.stderr)
    command = [
        maven, "--batch-mode", "--quiet", f"-Djavacpp.platform={_platform()}",
        *profiles, "--threads=2", "-Dmaven.test.skip", "package",
        "dependency:build-classpath", "-DincludeScope=runtime", "-Dmdep.outputFile=target/needs",
    ]  # fmt: skip
    try:
        ran = family.run(
            command, _BUILD_SECONDS, cwd=work, env=environment, stderr=subprocess.STDOUT
        )
    except subprocess.TimeoutExpired:
        raise CouldNotRun(
            f"Maven had not finished after {_BUILD_SECONDS} s. Check its access to the network."
        ) from None
    if ran.returncode != 0:
        plain = re.sub(r"\x1b\[\d*m", "", ran.stdout).partition("[ERROR] -> [Help 1]")[0]
        first_errors = "\n".join(plain.replace(str(work), str(root)).splitlines()[:12])
        raise CouldNotRun(
            f"The Java build failed. Mend what Maven names, or its access to the network:\n"
            f"{first_errors}"
        )


def _platform() -> str:
    system = {"darwin": "macosx"}.get(sys.platform, sys.platform)
    host = f"{system}-{platform.machine()}"
    if host not in ("linux-x86_64", "macosx-arm64", "macosx-x86_64"):
        raise CouldNotRun(f"JavaCPP-PyTorch has no natives for {host}. Use x86-64 Linux or macOS.")
    return host
