"""What users have kept from earlier releases works unchanged. The copies are in released/."""

import hashlib
import json
import re
import shutil

import pytest
import safetensors.torch
import torch

import python_ref
from parity_tests import Case, KnownFailures
from parity_tests.cases import CASES
from parity_tests.ports.replay import read_replay
from parity_tests.protocol import wire
from parity_tests.traces.files import TraceComparison
from python_ref.checkpoint import Checkpoint, CheckpointError, load_weights, save_weights
from python_ref.workloads.optimizers import build
from python_ref.workloads.settings import Settings
from python_ref.workloads.trainer import Trainer
from tests.python_ref.test_resuming import Run
from tests.support import RELEASED, java_command, run
from tests.train.test_train_commands import weights

LATER = RELEASED.with_name("cee5bb6")


def test_a_released_case_keeps_its_name_and_program():
    released = json.loads((RELEASED / "cases.json").read_text())
    digests = {name: hashlib.sha256(wire.encode(CASES[name].program)) for name in released}
    assert {name: digest.hexdigest()[:16] for name, digest in digests.items()} == released


@pytest.mark.parametrize(
    "file",
    [*sorted(RELEASED.glob("known/*")), LATER / "known/floor-at-1.txt"],
    ids=lambda file: f"{file.parts[-3]}-{file.stem}",
)
def test_an_earlier_list_is_red_until_it_is_migrated_and_keeps_its_words(plant, file, tmp_path):
    fault, copy = file.stem.replace("-", " "), shutil.copy(file, tmp_path)
    arguments = {"cases": [], "examples": 5, "keyword": "scaler", "known": copy}
    report = plant(fault, **arguments)
    assert (report.exit_status, "Only a difference that is pinned" in report.text()) == (1, True)
    report.pinned.write(copy)
    plant(fault, **arguments).require_parity()
    old, new = KnownFailures.read(file).entries, KnownFailures.read(copy).entries
    for name, entry in old.items():
        assert (new[name].reason, new[name].comments) == (entry.reason, entry.comments)
        assert entry.pins in ({}, new[name].pins)


def test_a_list_that_a_user_wrote_opens_whole(tmp_path):
    file = RELEASED / "known-by-users/flax.txt"
    KnownFailures.read(file).write(copy := tmp_path / "copy")
    assert set(file.read_text().splitlines()) - set(copy.read_text().splitlines()) <= {"version: 1"}


def test_replay_files_still_show_their_faults(plant):
    cases = [Case(file.stem, read_replay(file)) for file in RELEASED.glob("replays/*")]
    assert plant(cases=cases)
    report = plant("floor at 1", "misses NaN", "clears at every exit", cases=cases)
    assert [outcome.status for outcome in report.outcomes] == ["failed"] * len(cases)
    assert len(cases) >= 3


@pytest.mark.parametrize(
    "file",
    [*sorted(RELEASED.glob("checkpoints/*")), LATER / "checkpoints/java.safetensors"],
    ids=lambda file: f"{file.parts[-3]}-{file.stem}",
)
def test_a_checkpoint_opens_whole_and_resumes_in_both_languages(file, tmp_path):
    Trainer(Settings("optimizers", resume=str(file)), python_ref).save(str(tmp_path / "again"))
    assert weights(tmp_path / "again") == weights(file)
    result = run(
        [*java_command(), "optimizers", "--precision=fp16", "--steps=11", "--resume", file],
        tmp_path,
    )
    assert re.findall(r"^step (\d+)", result.stdout, re.M) == ["11"], result.stdout + result.stderr


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("scheduled", {"optimizer": "AdamW", "scheduler": "one cycle", "weight_decay": 0.3}),
        ("nadam", {"optimizer": "NAdam"}),
    ],
)
def test_pythons_own_state_in_a_checkpoint_of_version_1_opens_whole(name, settings):
    file, resumed = LATER / f"checkpoints/{name}.safetensors", Run(1, **settings)
    assert resumed.checkpoint().load(file).step == 3
    stored, state = safetensors.torch.load_file(file), resumed.optimizer.state_dict()
    restored = {f"model.{key}": tensor for key, tensor in resumed.model.state_dict().items()} | {
        f"optimizer.0.state.{position}.{key}": tensor
        for position, slot in state["state"].items()
        for key, tensor in slot.items()
    }
    assert restored.keys() == {key for key in stored if key.startswith(("model", "optimizer.0.s"))}
    assert all(tensor.equal(stored[key]) for key, tensor in restored.items())
    (never_stopped := Run(0, **settings)).train(3)
    assert state["param_groups"] == never_stopped.optimizer.state_dict()["param_groups"]
    assert [scheduler.state_dict() for scheduler in resumed.schedulers] == [
        scheduler.state_dict() for scheduler in never_stopped.schedulers
    ]
    with pytest.raises(CheckpointError, match="optimizer 0 was a "):
        Run(1, **settings | {"optimizer": "RAdam"}).checkpoint().load(file)


def test_each_rank_gets_its_own_random_state_from_a_checkpoint_of_version_1(monkeypatch):
    file, workload = LATER / "checkpoints/two-ranks.safetensors", build(Settings("optimizers"))
    optimizers = [phase.optimizer for phase in workload.phases]
    checkpoint = Checkpoint(workload.model, optimizers, python_ref.GradScaler("cpu"))
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, key in enumerate(["random.cpu", "rank.1.random.cpu"]):
        monkeypatch.setenv("RANK", str(rank))
        assert checkpoint.load(file).step == 10
        assert torch.get_rng_state().equal(safetensors.torch.load_file(file)[key])


@pytest.mark.parametrize("file", sorted(LATER.glob("weights/*")), ids=lambda file: file.stem)
def test_weights_open_whole(file, tmp_path):
    load_weights(file, model := build(Settings("optimizers", seed=1)).model)
    save_weights(tmp_path / "again", model)
    assert weights(tmp_path / "again") == weights(file)


def test_traces_of_version_1_are_still_compared(tmp_path):
    folder = RELEASED.with_name("version-1")
    shutil.copy(folder / "trace.jsonl", copy := tmp_path / "copy")
    assert TraceComparison(folder / "trace.jsonl", copy).exit_status == 0
    found = TraceComparison(folder / "trace.jsonl", folder / "other-rate.jsonl")
    assert (found.divergence.step, "learning rates" in found.divergence.cause) == (1, True)
