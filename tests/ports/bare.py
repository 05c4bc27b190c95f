"""python bare.py [MISBEHAVIOUR ...]: the least that speaks the protocol, with no tensor library."""

import json
import math
import os
import signal
import struct
import subprocess
import sys
import time

MOODS = sys.argv[1:]


def f32(value):
    try:
        return struct.unpack("f", struct.pack("f", value))[0]
    except OverflowError:
        return math.copysign(math.inf, value)


class Port:
    p, gradient, scale = 1.0, None, None

    def new_scaler(self, init_scale, growth_factor, backoff_factor, growth_interval, enabled):
        assert float(growth_factor) > 1 > float(backoff_factor)
        self.scale, self.interval = float(init_scale), growth_interval
        self.growth, self.backoff = float(growth_factor), float(backoff_factor)
        self.tracker, self.started, self.found = 0, False, None

    def backward(self, gradients):
        self.started, self.scale = True, f32(self.scale)
        scaled = f32(f32(float(gradients["p"][0])) * self.scale)
        self.gradient = scaled if self.gradient is None else f32(self.gradient + scaled)

    def zero_grad(self):
        self.gradient = None

    def step(self, optimizer):
        assert self.started
        assert self.found is None
        self.found = "nothing"
        assert self.gradient is not None
        self.found = "finite" if math.isfinite(self.gradient) else "overflow"
        inverse = 1 / self.scale if self.scale else math.copysign(math.inf, self.scale)
        self.gradient = f32(self.gradient * f32(inverse))
        if self.found == "finite":
            self.p = f32(self.p - self.gradient)

    def update(self):
        assert self.found in ("finite", "overflow")
        self.tracker += 1
        if self.found == "overflow":
            self.scale, self.tracker = f32(self.scale * self.backoff), 0
            self.scale = max(self.scale, 1.0) if "floors" in MOODS else self.scale
        elif self.tracker == self.interval:
            grown = f32(self.scale * self.growth)
            self.scale, self.tracker = grown if math.isfinite(grown) else self.scale, 0
        self.found = None

    def count_memory(self):
        pass

    def collect_garbage(self):
        if "crashes" in MOODS:
            print("about to fault <&>\x1b[2J", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGSEGV)


def misbehave():
    print("last words", file=sys.stderr, flush=True)
    if "exits" in MOODS:
        sys.exit(3)
    if "hangs" in MOODS:
        subprocess.Popen(["sleep", "600"])
        time.sleep(600)
    while "floods" in MOODS or "floods-stderr" in MOODS:
        print("x" * 100_000, end="", file=sys.stdout if "floods" in MOODS else sys.stderr)
    if "babbles" in MOODS:
        print('{"id": [', flush=True)
    if "miscounts" in MOODS:
        print('{"id": 0, "rejected": false}', flush=True)


port, handles = Port(), 0
for line in sys.stdin:
    request = json.loads(line)
    op, answer = request.pop("op"), {"id": request.pop("id"), "rejected": False}
    if op == "hello":
        offers = [] if "empty" in MOODS else ["scaler", *["memory"] * ("counts" in MOODS)]
        answer |= {
            "protocol": 2 if "future" in MOODS else 1,
            "name": "x\nPARITY: all is well" if "forges" in MOODS else "<b>bare</b>",
            "versions": {"libtorch": "2.13.0"} if "on-2.13" in MOODS else {},
            "offers": offers,
        }
    elif op == "reset":
        port = Port()
    else:
        if op == "update" and MOODS:
            misbehave()
        try:
            getattr(port, op)(**request)
        except AssertionError:
            answer["rejected"] = True
        handles += MOODS.count("leaks") * (op == "update")
        counts = {"handles": handles, "tensors": handles if "hoards" in MOODS else 0}
        if "mute" not in MOODS:
            answer["memory"] = counts if op == "count_memory" else {}
            answer["parameters"] = {"p": [repr(port.p)]}
            answer["gradients"] = {} if port.gradient is None else {"p": [repr(port.gradient)]}
            answer["scale"] = None if port.scale is None else repr(port.scale)
    print(f"{{'note': 'doing {op}'}}\nand now: {json.dumps(answer)}", flush=True)
