"""The situations of autocast's calls."""

from collections.abc import Iterator

from parity_tests.cases.situation import Situation as S
from parity_tests.protocol import ops
from parity_tests.protocol.answers import Flags, Observation
from parity_tests.protocol.world import World

_INITIAL = Flags(False, "bfloat16", False, "float16", cache_enabled=True, depth=0)
_DEEP = 4


class RegionHistory:
    def __init__(self, world: World) -> None:
        self._world = world
        self._has_cast = False
        self._since_first_cast: set[S] = set()

    def follow(self, op: ops.Op, before: Observation, after: Observation) -> Iterator[S]:
        depth = self._world.depth
        match op:
            case ops.Enter():
                yield from _of_entry(op, before.autocast or _INITIAL, after.autocast or _INITIAL)
                if self._world.is_in_any_region:
                    self._note(S.CACHE_ACROSS_NESTING)
            case ops.Exit():
                yield S.EXIT_BY_EXCEPTION if op.exception else S.REGION
                if not (before.autocast or _INITIAL).cpu_enabled:  # for whatever reason
                    yield S.DISABLED_REGION
                self._note(S.CACHE_ACROSS_NESTING if depth > 1 else S.CACHE_AFTER_LAST_EXIT)
            case ops.Probe() | ops.Forward():
                yield S.PROBE
                if isinstance(op, ops.Probe) and op.operator in ("no_grad", "inference"):
                    yield S.NO_GRAD_CAST
                if (before.autocast or _INITIAL).cpu_enabled:
                    yield from self._since_first_cast
                    self._has_cast = True
            case ops.CallInRegion():
                entry = ops.Enter(dtype=op.dtype, enabled=op.enabled)
                yield from _of_entry(entry, before.autocast or _INITIAL)
                self._has_cast |= op.with_gradients and op.enabled
                yield from [S.EXIT_BY_EXCEPTION] * op.exception
                self._note(S.CACHE_ACROSS_NESTING if depth else S.CACHE_AFTER_LAST_EXIT)
            case ops.Prepare():
                yield S.PREPARED_REGION
                yield from _of_entry(ops.Enter(op.device, op.dtype, op.enabled, op.cache_enabled))
            case ops.SetFlags():
                yield from (S.RAW_FLAGS, S.NESTING)  # they stand for an outer region
            case ops.SwitchThread():
                yield S.SECOND_THREAD

    def _note(self, situation: S) -> None:
        if self._has_cast:
            self._since_first_cast.add(situation)


def _of_entry(op: ops.Enter, outside: Flags = _INITIAL, inside: Flags = _INITIAL) -> Iterator[S]:
    on_cuda = op.device == "cuda"
    dtype = op.dtype or (inside.cuda_dtype if on_cuda else inside.cpu_dtype)
    inherits_dtype = op.dtype is None and dtype != ("float16" if on_cuda else "bfloat16")
    kinds = {
        S.REGION: True,
        S.NESTING: outside.depth > 0,
        S.DEEP_NESTING: outside.depth >= _DEEP,
        S.CUDA_REGION: on_cuda,
        S.DISABLED_REGION: not op.enabled,
        S.FLOAT16_REGION: not on_cuda and dtype == "float16",
        S.UNSUPPORTED_DTYPE: dtype not in ("float16", "bfloat16"),
        S.CACHE_FLAG: op.cache_enabled is not None,
        S.INHERITANCE: inherits_dtype or (op.cache_enabled is None and not outside.cache_enabled),
    }
    return (kind for kind, holds in kinds.items() if holds)
