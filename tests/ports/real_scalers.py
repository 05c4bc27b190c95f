"""python -m tests.ports.real_scalers NAME ITERATIONS runs a real package on random overflows.

It prints one line of JSON for each run. tests/ports/recorded has these lines for 200 iterations.
"""

import importlib
import json
import random
import sys

# For each package: a profile, and the same options in its adapter's words.
OPTIONS = {
    "megatron": {
        "megatron": {},
        "megatron,min_scale=0.1,hysteresis=1": {"min_scale": 0.1, "hysteresis": 1},
        "megatron,min_scale=24,hysteresis=4": {"min_scale": 24.0, "hysteresis": 4},
    },
    "deepspeed": {
        "deepspeed": {},
        "deepspeed,min_scale=0.1,hysteresis=1": {"min_scale": 0.1, "delayed_shift": 1},
        "deepspeed,hysteresis=3,consecutive_hysteresis=true": {
            "delayed_shift": 3,
            "consecutive_hysteresis": True,
        },
        "deepspeed,raise_error_at_min_scale=true": {"raise_error_at_min_scale": True},
    },
    "keras": {"keras": {}},
    "jmp": {"jmp": {}, "jmp,min_scale=0.1": {"min_loss_scale": 0.1}},
    "flax": {"flax": {}, "flax,min_scale=0.1": {"minimum_scale": 0.1}},
}
RUNS = [  # the first scale, the growth factor, the interval, and the share of overflows
    (64.0, 2.0, 3, 0.25),
    (1000.1, 1.1, 1, 0.5),
    (32.0, 3.0, 2, 0.85),
    (2.0**120, 1.7, 1, 0.2),
    (65536.0, 2.0, 9, 0.05),
]


def runs_of(name, iterations):
    adapter, dice = importlib.import_module(f"{name}_schedule"), random.Random(name)
    usual = getattr(adapter, "OPTIONS", {})
    for profile, options in OPTIONS[name].items():
        adapter.OPTIONS = usual | options
        for scale, growth, interval, share in RUNS:
            settings = {"init_scale": scale, "growth_interval": interval}
            if not hasattr(adapter, "LACKS"):
                backoff = 1 / growth if name == "jmp" else 0.9 / growth
                settings |= {"growth_factor": growth, "backoff_factor": backoff}
            history = "".join("x" if dice.random() < share else "." for _ in range(iterations))
            moves = list(moves_of(adapter.Schedule(**settings), history))
            yield {"profile": profile, "settings": settings, "history": history, "moves": moves}


def moves_of(schedule, history):
    """Each update that moves the scale or throws, by its index."""
    for index, outcome in enumerate(history):
        before, threw = schedule.get_scale(), False
        try:
            schedule.update(outcome == "x")
        except Exception:
            threw = True
        if threw or schedule.get_scale() != before:
            yield [index, "throws" if threw else schedule.get_scale()]


if __name__ == "__main__":
    runs = list(runs_of(sys.argv[1], int(sys.argv[2])))
    print(*(json.dumps(run, separators=(",", ":")) for run in runs), sep="\n")
