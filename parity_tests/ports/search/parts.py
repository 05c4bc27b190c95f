"""The searches in parts, and their programs: from the cache, or else drawn by a child."""

from collections.abc import Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass

import msgspec

from parity_tests.processes import launches
from parity_tests.processes.cache import Cache, cache_folder
from parity_tests.processes.job import start_job
from parity_tests.protocol import ops, wire
from parity_tests.protocol.features import Feature

DEFAULT_EXAMPLES = 300
_PART = 75  # examples: parts spread over cores, and bound what hypothesis remembers
_SEARCHES = {"scaler": Feature.SCALER, "autocast": Feature.AUTOCAST, "model": Feature.MODEL}

_decode: wire.Decoder[list[ops.Program]] = wire.Decoder(list[ops.Program])


@dataclass(frozen=True)
class Part:
    """A piece of one search, which depends on no other piece."""

    search: str
    number: int
    examples: int
    seed: int

    @property
    def name(self) -> str:
        return f"search-{self.search}-{self.number}"

    @property
    def needs(self) -> set[Feature]:
        return {_SEARCHES[self.search]}


def parts(examples: int = DEFAULT_EXAMPLES, seed: int = 0) -> list[Part]:
    return [
        Part(search, start // _PART + 1, min(_PART, examples - start), seed)
        for search in _SEARCHES
        for start in range(0, examples, _PART)
    ]


@contextmanager
def drawing(
    wanted: Sequence[Part], offers: Set[Feature], cache: Cache
) -> Iterator[Iterator[list[ops.Program]]]:
    """The programs of each part in turn. Later ones are drawn while earlier ones are run."""
    keys = [msgspec.json.encode([part, sorted(offers)]) for part in wanted]
    texts = list(map(cache.get, keys))
    with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        if None in texts:
            home = {"HYPOTHESIS_STORAGE_DIRECTORY": str(cache_folder() / "hypothesis")}
            job = stack.enter_context(
                start_job("The search", launches.child("ports.search.draw"), home)
            )
            stack.callback(thread.shutdown, cancel_futures=True)
            stack.callback(job.kill)

        def draw(part: Part, key: bytes) -> bytes:
            text: bytes = job.call("draw", *astuple(part), sorted(offers)).encode()
            cache.put(key, text)
            return text

        ordered = [
            t or thread.submit(draw, p, k) for p, k, t in zip(wanted, keys, texts, strict=True)
        ]
        yield (_decode(t if isinstance(t, bytes) else t.result()) for t in ordered)
