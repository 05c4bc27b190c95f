"""One check's child processes, from their start to their certain end."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from parity_tests.ports.run.lockstep import Lockstep
from parity_tests.ports.subjects.oracle import Oracle
from parity_tests.ports.subjects.port import Port, children_of
from parity_tests.processes import launches
from parity_tests.processes.cache import Cache
from parity_tests.processes.child import interrupted_by_termination


@dataclass(frozen=True)
class Lanes:
    """Each lane has its own oracle and ports."""

    all: list[Lockstep]
    cache: Cache
    threads: Executor

    @property
    def first(self) -> Lockstep:
        return self.all[0]

    def spread(self, work: Callable[[Lockstep, slice], None]) -> None:
        """Each lane takes its share of any list. The first stays on this thread, for Ctrl-C."""
        shares = [slice(lane, None, len(self.all)) for lane in range(len(self.all))]
        others = self.threads.map(work, self.all[1:], shares[1:])
        work(self.first, shares[0])
        list(others)


@contextmanager
def open_lanes(
    port: Port, oracle: Port, device: str, timeout: float, count: int
) -> Iterator[Lanes]:
    launches.require_device(device)
    with ExitStack() as stack:
        stack.enter_context(interrupted_by_termination())
        children = children_of(stack.enter_context(port))
        threads = stack.enter_context(ThreadPoolExecutor(5 * count))
        ports = [children.subjects(port, device, f"port {lane}") for lane in range(count)]
        oracles = [children.subjects(oracle, device, f"oracle {lane}")[0] for lane in range(count)]
        everyone = [*oracles, *(subject for lane in ports for subject in lane)]
        try:
            for subject in everyone:
                subject.begin(timeout)
                if subject not in oracles:
                    subject.start()
            cache = children.cache
            greeted = threads.map(lambda subject: Oracle(subject, cache), oracles)
            for subject in ports[0]:  # before the oracle, so that the port's error comes at once
                subject.greet()
            lanes = [Lockstep(*lane, threads) for lane in zip(greeted, ports, strict=True)]
            yield Lanes(lanes, cache, threads)
        except BaseException:
            # End the children, wait for the threads that read them, and only then close the pipes.
            for subject in everyone:
                subject.kill()
            threads.shutdown(cancel_futures=True)
            children.close()
            raise
