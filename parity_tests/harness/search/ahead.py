"""Draws the next part of a search while the subjects work on this one."""

from collections.abc import Set
from concurrent.futures import Future, ThreadPoolExecutor

from parity_tests.harness.search import Part
from parity_tests.protocol import ops
from parity_tests.protocol.features import Feature


class DrawnAhead:
    def __init__(self, offers: Set[Feature]) -> None:
        self._offers = offers
        self._thread = ThreadPoolExecutor(1)  # one, so that no two machines run at once
        self._ordered: dict[Part, Future[list[list[ops.Program]]]] = {}

    def order(self, part: Part) -> None:
        if part not in self._ordered and part.needs in self._offers:
            self._ordered[part] = self._thread.submit(list, part.batches(self._offers))

    def take(self, part: Part) -> list[list[ops.Program]]:
        """The batches of a part that was ordered."""
        return self._ordered.pop(part).result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
