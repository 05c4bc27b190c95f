"""The Java of the manual compiles, and section 4 of its guide gives PARITY as it stands."""

import os
import re
import sys
import zipfile
from pathlib import Path

import pytest

from parity_tests.processes import java_build
from parity_tests.processes.natives import wheel_libtorch
from parity_tests.traces.files import TraceComparison
from tests.project.test_readme import MANUAL, README, blocks, java_block_with
from tests.support import ROOT, amp_parity, java_command, run

IMPORTS = java_block_with("import java.time.Duration;")
(BATCHES,) = (block for block in blocks("python", MANUAL) if "save_file" in block)
# What the pieces take for granted.
FIELDS = """
ExportedModel model; Adam optimizer; GradScaler scaler; Recorder recorder; ShuffledBatches batches;
Map<String, Tensor> inputs; Path file; long step, batchesTaken; int steps;
"""

MODEL = """
import torch
from torch import nn

class Model(nn.Sequential):
    def forward(self, features, labels=None):
        logits = super().forward(features)
        if labels is None:
            return {"logits": logits}
        return {"loss": 10 * nn.functional.cross_entropy(logits, labels), "logits": logits}

def build():
    layers = [(nn.Linear(16, 16), nn.LayerNorm(16), nn.Dropout(0.1)) for _ in range(4)]
    model = Model(*sum(layers, ()))
    weights = [p for name, p in model.named_parameters() if not name.endswith("bias")]
    biases = [p for name, p in model.named_parameters() if name.endswith("bias")]
    groups = [{"params": weights}, {"params": biases, "weight_decay": 0}]
    examples = [{"features": torch.randn(16), "labels": i} for i in range(14)]
    loader = torch.utils.data.DataLoader(examples, 4, shuffle=True)
    return model, torch.optim.AdamW(groups, 1e-4), loader
"""

PYTHON_LOOP = """
import safetensors.torch, torch, python_ref, my_training
torch.set_num_threads(1)
torch.manual_seed(0)
model, optimizer, loader = my_training.build()
scaler, epochs = torch.amp.GradScaler("cpu"), 5
{start}
with python_ref.Recorder("{trace}", model, [optimizer], scaler) as recorder:
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(**batch)["loss"]
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        recorder.record(loss)
features = safetensors.torch.load_file("batch-1.safetensors")["features"]
print(model.eval()(features)["logits"].argmax().item())
"""

JAVA_PROGRAM = f"""{IMPORTS}
class Guide {{
  public static void main(String[] args) throws Exception {{
    Libtorch.use(Path.of(args[0]));
    torch.set_num_threads(1);
    var model = ExportedModel.load(Path.of("model.safetensors"));
    var scaler = GradScaler.builder().build();
    int steps = 20;
    {java_block_with("addGroup")}
    try (var recorder = new Recorder(Path.of(args[1]), model, List.of(optimizer), scaler)) {{
      {java_block_with("clipNorm")}
    }}
    var inputs = Safetensors.read(Path.of("batch-1.safetensors"));
    inputs.remove("labels");
    {java_block_with("model.eval()")}
  }}
}}
"""


def train_in_python(folder, trace, start=BATCHES):
    result = run([sys.executable, "-c", PYTHON_LOOP.format(start=start, trace=trace)], folder)
    assert result.returncode == 0, result.stderr
    return result.stdout


def train_in_java(folder, trace, program=JAVA_PROGRAM):
    (folder / "Guide.java").write_text(program)
    result = run([*java_command("Guide.java"), wheel_libtorch(), trace], folder)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """The folder, and what Python and Java have predicted."""
    folder = tmp_path_factory.mktemp("guide")
    (folder / "my_training.py").write_text(MODEL)
    command = re.search(r"^amp-parity (export my_training.*)", MANUAL, re.M)[1]
    exported = amp_parity(*command.split(), cwd=folder)
    assert exported.returncode == 0, exported.stderr
    return folder, train_in_python(folder, "python.jsonl"), train_in_java(folder, "java.jsonl")


@pytest.mark.long
def test_a_loader_two_groups_and_clipping_give_parity(followed):
    folder, in_python, in_java = followed
    found = TraceComparison(folder / "python.jsonl", folder / "java.jsonl")
    assert found.exit_status == 0, found.text()
    assert int(in_python) == int(in_java)


@pytest.mark.long
def test_a_loader_that_runs_after_the_seed_gives_none(followed):
    folder, *_ = followed
    train_in_python(folder, "late.jsonl", f"{BATCHES}iter(loader)")
    found = TraceComparison(folder / "late.jsonl", folder / "java.jsonl")
    assert found.exit_status == 1
    assert "DataLoader" in found.divergence.cause


@pytest.mark.long
def test_clipping_in_the_order_of_the_groups_gives_none(followed):
    folder, *_ = followed
    program = JAVA_PROGRAM.replace("clipNorm(model.", "clipNorm(optimizer.")
    train_in_java(folder, "groups.jsonl", program)
    found = TraceComparison(folder / "python.jsonl", folder / "groups.jsonl")
    assert found.exit_status == 1
    assert "same order" in found.divergence.cause


def compiled(sources, folder):
    files = []
    for number, source in enumerate(sources):
        name = re.search(r"\bclass (\w+)[^.\n]*\{", source)[1]
        (folder / str(number)).mkdir(parents=True)
        files.append(folder / str(number) / f"{name}.java")
        files[-1].write_text(f"package p{number}; import org.bytedeco.pytorch.*; {source}")
    classpath = os.pathsep.join(java_build.classpath())
    return run(["javac", "-proc:none", "-cp", classpath, "-d", folder, *files], folder)


@pytest.mark.long
def test_all_java_compiles_beside_javacpps_wildcard(tmp_path):
    def whole(block):
        in_a_method = (
            f"{IMPORTS} class Piece {{ {FIELDS} void run() throws Exception {{ {block} }}}}"
        )
        return block if "class " in block else in_a_method

    sources = [whole(block) for block in blocks("java", README + MANUAL) if block != IMPORTS]
    examples = [file for file in ROOT.glob("examples/**/*.java") if file.name != "ParityTest.java"]
    result = compiled(sources + [file.read_text() for file in examples], tmp_path / "right")
    assert result.returncode == 0, result.stderr
    unnamed = [source.replace("import ampparity.training.Adam;", "") for source in sources]
    assert "Adam is ambiguous" in compiled(unnamed, tmp_path / "wrong").stderr


def test_only_adam_shares_its_name_with_a_class_of_javacpps():
    theirs = set()
    for jar in java_build.classpath():
        if Path(jar).name.startswith(("pytorch-", "javacpp-1")):
            with zipfile.ZipFile(jar) as classes:
                listing = "\n".join(classes.namelist())
            theirs |= set(re.findall(r"(?:pytorch/|javacpp/|torch\$)(\w+)\.class", listing))
    libraries = ("amp", "training", "bridge", "testkit")
    sources = [file for name in libraries for file in ROOT.glob(f"java/{name}/src/main/**/*.java")]
    ours = {file.stem for file in sources if "\npublic " in file.read_text()}
    assert ours & theirs == {"Adam"}
