"""One run's subjects, from their start to their certain end."""

import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

from parity_tests.harness import launches
from parity_tests.harness.explain import is_other_torch, torch_version
from parity_tests.harness.judge import Judge
from parity_tests.harness.lockstep import Lockstep
from parity_tests.harness.report import Setting
from parity_tests.harness.search import DEFAULT_EXAMPLES
from parity_tests.harness.subject import ANSWER_SECONDS, Launch, Subject
from parity_tests.protocol.features import Feature


@dataclass(frozen=True)
class Options:
    """With none of the three ways in, the subjects are the bundled ones."""

    python: str | None = None
    java: str | None = None
    classpath: str | None = None
    command: str | None = None
    seed: int = 0
    examples: int = DEFAULT_EXAMPLES
    level: Literal["core", "misuse"] = "misuse"
    known_failures: Mapping[str, str] = field(default_factory=dict)
    timeout: float = ANSWER_SECONDS
    keyword: str = ""
    device: str = "cpu"


@contextmanager
def open_judge(options: Options) -> Iterator[Judge]:
    with ExitStack() as stack:
        stack.enter_context(interrupted_by_termination())
        port = _port(options)
        tested = (
            replace(port, answer_seconds=options.timeout)
            if port
            else launches.bundled_java(options.device)
        )
        subjects = oracle, reference, last = [
            Subject(replace(launch, device=options.device))
            for launch in (launches.oracle(), launches.reference(), tested)
        ]
        for subject in subjects:
            stack.callback(subject.close)
        # Beside someone's port, the reference is only started if there is a divergence to show.
        needed = [last, oracle] if port else [last, reference, oracle]
        for subject in needed:
            subject.start()
        for subject in needed:
            subject.greet()
        if last.name in (oracle.name, reference.name):
            last.name += " (port)"
        lockstep = Lockstep(oracle)
        # In reverse: end the children, wait for the threads that read them, then close the pipes.
        stack.callback(lockstep.close)
        for subject in subjects:
            stack.callback(subject.kill)
        yield Judge(
            lockstep,
            [last] if port else [reference, last],
            [reference] if port else [],
            core_only=options.level == "core",
            known_failures=options.known_failures,
        )


def setting_of(judge: Judge, options: Options) -> Setting:
    oracle = judge.lockstep.oracle
    limits = ["core rules only"] if options.level == "core" else []
    if is_other_torch(oracle):
        limits.append("without the rules that changed after torch 2.10")
    if options.device != "cpu":
        limits.append(f"on {options.device}, without shared parameters and bfloat16 gradients")
    if options.examples == 0:
        limits.append("no random search")
    if options.keyword:
        limits.append(f"only -k {options.keyword}")
    return Setting(
        [subject.name for subject in judge.subjects],
        torch_version(oracle),
        judge.subjects[-1].versions | oracle.versions,
        [feature.value for feature in Feature if feature not in judge.offers],
        limits,
        options.seed,
    )


@contextmanager
def interrupted_by_termination() -> Iterator[None]:
    """Children have sessions of their own, so a signal that ends us must let us end them first."""
    is_main = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGTERM, signal.SIGHUP) if is_main else ()
    previous = {number: signal.signal(number, signal.default_int_handler) for number in signals}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _port(options: Options) -> Launch | None:
    if options.python is not None:
        return launches.python_port(options.python)
    if options.java is not None:
        return launches.java_port(options.java, options.classpath, options.device)
    if options.command is not None:
        return launches.command_port(options.command)
    return None
