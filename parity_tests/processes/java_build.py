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
# These flags make Maven take the binding for each version of libtorch.
BINDINGS: dict[str, list[str]] = {"2.10.0": [], "2.13.0": ["-Dtorch=2.13"]}
_MODULES = ("amp", "training", "workloads", "bridge", "testkit")
_OLDEST_JDK = 17
_BUILD_SECONDS = 1800  # a first build downloads about 150 MB


def source_root() -> Path:
    """Returns the folder of the top pom, which is inside an installed wheel or is the checkout."""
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
    """Returns the binding on a user's classpath, or else the nearest to the installed torch."""
    brought = (v for v in BINDINGS for jar in theirs if Path(jar).name.startswith(f"pytorch-{v}-"))
    return next(brought, None) or (min if installed_torch().startswith("2.10.") else max)(BINDINGS)


def classpath(device: str = "cpu", binding: str | None = None) -> list[str]:
    """Returns our jars and their dependencies, and builds them first if need be."""
    return Build(device, binding).classpath(_MODULES)


def benchmarks_classpath() -> list[str]:
    """Returns what goes beside `classpath()` to run JMH and the soak test."""
    return Build().classpath(["benchmarks"], "-Pbenchmarks")


class Build:
    """This is the build of the present sources. It has a folder for each module in the cache."""

    def __init__(self, device: str = "cpu", binding: str | None = None) -> None:
        self._flags = [f"-Djavacpp.platform={_platform()}", *BINDINGS[binding or binding_for()]]
        if device == "cuda":
            self._flags.append("-Pcuda")
        self._sources = {
            path.relative_to(source_root()): path.read_bytes()
            for pattern in ("pom.xml", "java/*/pom.xml", "java/*/src/main/**/*")
            for path in sorted(source_root().glob(pattern))
            if path.is_file()
        }
        digest = hashlib.sha256(repr(self._flags).encode())
        for name, content in self._sources.items():
            digest.update(f"{name}\0".encode() + hashlib.sha256(content).digest())
        self.folder = cache_folder() / "java" / digest.hexdigest()[:16]
        # One lock serves all builds, since they also share Maven's repository.
        self.lock = FileLock(self.folder.with_name("lock"))

    def classpath(self, modules: Sequence[str], *flags: str) -> list[str]:
        try:
            with self.lock:
                if not all(map(self._entries, modules)):
                    self._build(flags)
        except OSError as error:
            raise CouldNotRun(
                f"Cannot build the Java port in {self.folder.parent}: {error}. "
                "Make room there, or point XDG_CACHE_HOME at a folder that you can write to."
            ) from None
        return list(dict.fromkeys(entry for module in modules for entry in self._entries(module)))

    def run_maven(self, project: Path, *flags: str) -> subprocess.CompletedProcess[str]:
        """Leaves each module's jar in its target folder, beside a list of what it needs."""
        environment = {**os.environ, "JAVA_HOME": str(java_home())}
        environment["MAVEN_OPTS"] = (
            f"-XX:-UsePerfData -XX:TieredStopAtLevel=1 {os.getenv('MAVEN_OPTS', '')}"
        )
        maven = shutil.which("mvn")
        if maven is None:
            raise CouldNotRun(
                "There is no Maven on PATH. Install Maven 3.8 or later, so that mvn runs."
            )
        command = [
            maven, "--batch-mode", "--threads=2", *self._flags, *flags, "package",
            "dependency:build-classpath", "-DincludeScope=runtime", "-DexcludeGroupIds=ampparity",
            "-Dmdep.outputFile=target/needs",
        ]  # fmt: skip
        try:
            return family.run(
                command, _BUILD_SECONDS, cwd=project, env=environment, stderr=subprocess.STDOUT
            )
        except subprocess.TimeoutExpired:
            raise CouldNotRun(
                f"Maven had not finished after {_BUILD_SECONDS} s. Check its access to the network."
            ) from None

    def keep(self, project: Path) -> None:
        """Stores what Maven made there. A module that is stored may be in use, and so stays."""
        for jar in project.glob("java/*/target/*.jar"):
            stored = self.folder / jar.parent.parent.name
            if not self._entries(stored.name):
                stored.mkdir(parents=True, exist_ok=True)
                (stored / "needs").unlink(missing_ok=True)
                shutil.copy(jar, stored)
                # It appears last and at once, since it says that the module is complete.
                shutil.copy(jar.with_name("needs"), stored / "draft")
                (stored / "draft").rename(stored / "needs")

    def _entries(self, module: str) -> list[str]:
        """Returns nothing unless the module's jar is there, and all that it needs."""
        needs = self.folder / module / "needs"
        jar = next(needs.parent.glob("*.jar"), None)
        if jar is None or not needs.exists():
            return []
        entries = [str(jar), *needs.read_text(encoding="utf-8").split(os.pathsep)]
        return entries if all(Path(entry).exists() for entry in entries) else []

    def _build(self, flags: Sequence[str]) -> None:
        work = self.folder.with_name("work")
        shutil.rmtree(work, ignore_errors=True)
        for name, content in self._sources.items():
            (work / name).parent.mkdir(parents=True, exist_ok=True)
            (work / name).write_bytes(content)
        size = "600 MB" if "-Pcuda" in self._flags else "150 MB"
        print(
            f"Building the Java port with Maven (the first build downloads {size})", file=sys.stderr
        )
        ran = self.run_maven(work, "--quiet", "-Dmaven.test.skip", *flags)
        if ran.returncode != 0:
            plain = re.sub(r"\x1b\[\d*m", "", ran.stdout).partition("[ERROR] -> [Help 1]")[0]
            first_errors = "\n".join(plain.replace(str(work), str(source_root())).splitlines()[:12])
            raise CouldNotRun(
                f"The Java build failed. Mend what Maven names, or its access to the network:\n"
                f"{first_errors}"
            )
        self.keep(work)
        shutil.rmtree(work)


def _platform() -> str:
    system = {"darwin": "macosx"}.get(sys.platform, sys.platform)
    host = f"{system}-{platform.machine()}"
    if host not in ("linux-x86_64", "macosx-arm64", "macosx-x86_64"):
        raise CouldNotRun(f"JavaCPP-PyTorch has no natives for {host}. Use x86-64 Linux or macOS.")
    return host
