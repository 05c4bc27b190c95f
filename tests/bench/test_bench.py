"""`bench` reports ratios, and each of its parts still runs."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from parity_tests.bench import micro_python
from parity_tests.bench.report import Ratio, Samples, in_turn
from parity_tests.cli.bench import bench
from parity_tests.train.python_side import UserModelTrainer
from python_ref.workloads.settings import Settings
from tests.support import amp_parity


def test_a_ratio_is_the_median_over_pairs_of_turns():
    ours, theirs = in_turn(iter([1, 4, 30]).__next__, iter([2, 16, 10]).__next__, turns=3)
    assert Ratio("", ours, "", theirs).ratio == 0.5
    assert Ratio("", ours, "", theirs, paired=False).ratio == 0.4


def test_a_slow_turn_still_leaves_enough_for_a_median():
    (samples,) = in_turn(lambda: 1, seconds=0)
    assert len(samples.values) == 5


def test_the_report_has_the_ratios_and_judges_none(tmp_path, monkeypatch, capsys):
    slow = Ratio("<b>step", Samples([0.002, 0.004, 0.006]), "torch", Samples([1e-4] * 3))
    monkeypatch.setattr("parity_tests.bench.micro.measure", lambda device: [slow])
    for _ in range(2):  # the second replaces the reports of the first
        assert bench("micro", json=tmp_path / "json", html=tmp_path / "page") == 0
    assert (
        "4 ms ±25%   torch     100 us ±0%   40.00\n\nMEASURED: 1 ratio (cpu"
        in capsys.readouterr().out
    )
    (ratio,) = json.loads((tmp_path / "json").read_text())["ratios"]
    assert ratio.keys() == {"what", "java", "against", "other", "paired", "ratio"}
    assert "&lt;b&gt;step" in (tmp_path / "page").read_text()


@pytest.mark.parametrize("guard", [[], ["guarded", "True"], ["guarded", "False"]])
def test_pythons_scalers_can_be_timed(guard):
    parameters = ["device", "cpu", "tensors", "2", "size", "4", *guard]
    assert micro_python.measure("Micro.unscaleAndUpdate", parameters, 1) > 0


@pytest.mark.long
@pytest.mark.parametrize(("part", "ratios"), [("micro", 23), ("steps", 10), ("models", 3)])
def test_a_part_runs(tmp_path, part, ratios):
    result = amp_parity("bench", "--only", part, cwd=tmp_path)
    assert f"MEASURED: {ratios} ratios" in result.stdout, result.stderr


@pytest.mark.long
def test_a_turn_in_which_torch_compiles_again_is_not_timed(tmp_path):
    (tmp_path / "batch.json").write_text('{"names": ["0"], "options": null}')
    settings = Settings("tests.export.models.exact:signs_of_zero", "fp32", steps=1)
    trainer = UserModelTrainer(settings, torch.amp, tmp_path)

    def feed(rows):
        save_file({"0": torch.ones(rows, 4)}, tmp_path / "batch")
        trainer.feed([tmp_path / "batch"])

    trainer.describe()
    feed(2)
    trainer.compile()
    with mock.patch.object(trainer, "step", wraps=trainer.step) as step:
        for rows, steps_so_far in ((2, 1), (3, 3), (3, 4)):
            feed(rows)
            trainer.advance(1, False)
            assert step.call_count == steps_so_far


@pytest.mark.long
def test_the_headline_goes_on_without_a_compiler_and_its_pointers_stay_flat(tmp_path):
    lacking = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}
    result = amp_parity("bench", "--only", "minilm", "--json", "json", cwd=tmp_path, **lacking)
    assert "torch.compile is left out" in result.stderr
    ratios = json.loads((tmp_path / "json").read_text())["ratios"]
    assert [(r["what"], r["against"]) for r in ratios[:2]] == [
        ("step, MiniLM at 8 x 32, 1 thread", "Python"),
        ("peak memory, MiniLM at 8 x 32, 1 thread", "Python"),
    ]
    assert {r["ratio"] for r in ratios if "pointers" in r["what"]} == {1}
