"""Each profile is held to its package, unmodified and at a pinned version."""

import json
import shutil
import sys
from contextlib import contextmanager
from itertools import pairwise

import pytest

from parity_tests.protocol.profiles import read_profile
from python_ref.state.scaler import Scaler
from tests.ports.real_scalers import OPTIONS, moves_of
from tests.support import ROOT, amp_parity, installed_apart, run

EXAMPLE = ROOT / "examples/real_scalers"
SOURCES = {
    "megatron": "megatron/core/optimizer/grad_scaler.py",
    "deepspeed": "deepspeed/runtime/fp16/loss_scaler.py",
    "keras": "keras/src/optimizers/loss_scale_optimizer.py",
    "jmp": "jmp/_src/loss_scale.py",
    "flax": "flax/training/dynamic_scale.py",
}
EDITS = {
    "megatron": [
        ("_hysteresis_tracker <= 0", "_hysteresis_tracker == 0"),
        ("_hysteresis_tracker -= 1", "_hysteresis_tracker -= 2"),
        ("torch.max(", "torch.min("),
        ("_growth_tracker == self", "_growth_tracker > self"),
        ("_growth_tracker = 0\n            self._hysteresis_tracker -", "_hysteresis_tracker -"),
    ],
    "deepspeed": [
        ("cur_hysteresis == 1", "cur_hysteresis == 0"),
        ("last_overflow_iter) - 1", "last_overflow_iter)"),
        ("last_overflow_iter = self.cur_iter", "last_overflow_iter = -1"),
        ("if not self.consecutive_hysteresis", "if False"),
        ("scale_factor, self.min_scale)", "scale_factor, 0)"),
    ],
    "keras": [
        ("dynamic_growth_steps - 1", "dynamic_growth_steps"),
        ("dynamic_scale, 0.5", "dynamic_scale, 0.25"),
        ("dynamic_scale, 2.0", "dynamic_scale, 2.000001"),
        ("counter.\n        self.step_counter.assign(0)", "counter."),
        ("assign_add(1)", "assign_add(2)"),
    ],
    "jmp": [
        ("(self.period - 1)", "0"),
        (") * grads_finite", ")"),
        ("jnp.maximum(self.min_loss_scale,", "jnp.maximum(0.,"),
        ("jnp.isfinite(a).all()", "True"),
        ("loss_scale / self.factor", "loss_scale * (1 / self.factor)"),
    ],
    "flax": [
        ("fin_steps == self", "fin_steps + 1 == self"),
        ("grow | (~finite)", "grow"),
        ("jnp.finfo(jnp.float32).max", "jnp.inf"),
        ("minimum_scale is not None", "minimum_scale is None"),
        ("scale * self.backoff_factor", "scale / self.growth_factor"),
    ],
}


class Specified:
    def __init__(self, profile, init_scale, **settings):
        self.state = Scaler(init_scale, **settings, profile=read_profile(profile)).start()

    def update(self, found_inf):
        self.state = self.state.after(found_inf)
        assert not self.state.has_given_up

    def get_scale(self):
        return self.state.scale


def follows(lines, profile=None):
    runs = list(map(json.loads, lines))
    return runs and all(
        list(moves_of(Specified(profile or r["profile"], **r["settings"]), r["history"]))
        == r["moves"]
        for r in runs
    )


def recorded(name):
    return (ROOT / f"tests/ports/recorded/{name}.jsonl").read_text().splitlines()


@pytest.mark.parametrize("name", OPTIONS)
def test_a_profile_replays_what_its_package_did_and_no_other_profile_does(name):
    assert follows(recorded(name))
    usual = [line for line in recorded(name) if json.loads(line)["profile"] == name]
    assert [other for other in ("torch", *OPTIONS) if follows(usual, other)] == [name]


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    return installed_apart(EXAMPLE / "requirements.txt", tmp_path_factory)


def environment(packages):
    return {"PYTHONPATH": f"{packages}:{EXAMPLE}", "KERAS_BACKEND": "torch"}


def check(name, packages, folder, *flags):
    port = ["--python", f"{name}_schedule"]
    return amp_parity("check", *port, *flags, cwd=folder, **environment(packages))


@pytest.mark.long
@pytest.mark.parametrize("name", OPTIONS)
def test_a_package_follows_its_profile_over_long_random_sequences(packages, name):
    def record(iterations):
        command = [sys.executable, "-m", "tests.ports.real_scalers", name, iterations]
        lines = run(command, ROOT, **environment(packages)).stdout.splitlines()
        return [line for line in lines if line.startswith("{")]

    assert follows(record(2000))
    assert record(200) == recorded(name)


@pytest.mark.long
@pytest.mark.parametrize("name", OPTIONS)
def test_a_package_is_told_its_profile_and_passes_it(packages, name, tmp_path):
    against_torch = check(name, packages, tmp_path, "--examples", 0)
    assert against_torch.returncode == 1
    assert f"--profile {name}\n" in against_torch.stdout
    result = check(name, packages, tmp_path, "--profile", name)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.long
@pytest.mark.parametrize("kind", ["fused", "unfused"])
def test_deepspeeds_optimizers_follow_its_profile_and_halve_a_step_that_grows(packages, kind):
    command = [sys.executable, "-m", "tests.ports.deepspeed_optimizers", kind]
    result = run(command, ROOT, **environment(packages))
    lines = [line for line in result.stdout.splitlines() if line.startswith("{")]
    assert follows(lines), result.stderr
    assert not follows(lines, "deepspeed,raise_error_at_min_scale=true")
    for seen in map(json.loads, lines):
        scales = [seen["settings"]["init_scale"], *(scale for _, scale in seen["moves"])]
        growths = sum(after > before for before, after in pairwise(scales))
        assert seen["steps"].count(0.5) == growths > 0
        assert seen["steps"].count(1) == seen["history"].count(".") - growths


@pytest.mark.long
def test_the_verdict_names_what_deepspeed_does_beyond_its_schedule(plant):
    assert "halves that step's gradients" in plant(profile="deepspeed", keyword="floor").verdict


@contextmanager
def edited(file, old, new):
    """The file is replaced and not written to, since uv links it to its cache."""
    text, kept = file.read_text(), file.rename(file.with_suffix(".kept"))
    try:
        assert old in text
        file.write_text(text.replace(old, new))
        shutil.rmtree(file.parent / "__pycache__", ignore_errors=True)
        yield
    finally:
        kept.replace(file)
        shutil.rmtree(file.parent / "__pycache__", ignore_errors=True)


@pytest.mark.long
@pytest.mark.parametrize(("name", "edit"), [(n, e) for n in EDITS for e in EDITS[n]])
def test_an_edit_of_a_packages_logic_is_caught(packages, name, edit, tmp_path):
    with edited(packages / SOURCES[name], *edit):
        result = check(name, packages, tmp_path, "--profile", name, "--examples", 0)
    assert result.returncode == 1, result.stdout + result.stderr
    assert f"from the profile {name}" in result.stdout
