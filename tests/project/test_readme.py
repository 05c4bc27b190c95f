"""The README's commands and examples run as they stand. test_installs.py has its `pip install`."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, run

README = (ROOT / "README.md").read_text()
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def blocks(languages, page=README):
    return re.findall(rf"```(?:{languages})\n(.*?)```", page, re.S)


def followed(commands, folder):
    """What they print. Each must end as its remark says."""
    for example in blocks("python|java"):
        (folder / example.split()[1]).write_text(example)
    printed = ""
    for command in commands:
        result = run(["bash", "-c", command], folder, PATH=PATH)
        assert result.returncode == ("exit status 1" in command), result.stdout + result.stderr
        printed += result.stdout
    return printed


def assert_learns(losses):
    assert len(losses) == 100
    assert float(losses[-1]) < float(losses[0]) / 100


def test_the_exported_model_learns_in_java(tmp_path):
    printed = followed(blocks("sh")[-1].splitlines()[:2], tmp_path)
    assert_learns(re.findall(r"^loss (\S+)", printed, re.M))


@pytest.mark.long
def test_every_command_gives_its_verdict(tmp_path):
    printed = followed("".join(blocks("sh")[2:]).splitlines(), tmp_path)
    assert "--profile torch,min_scale=1" in printed.partition("NO PARITY")[0]
    assert "# wrong: they are still scaled" in printed
    assert (tmp_path / "run.html").is_file()


@pytest.mark.long
def test_the_first_command_passes():
    """The second is what CI runs."""
    parity, test = (line.split()[:2] for line in blocks("sh")[0].splitlines())
    assert " ".join(test) in (ROOT / ".ci/run").read_text()
    assert run(parity, ROOT, PYTEST_ADDOPTS="-k floor").returncode == 0


@pytest.mark.long
def test_the_first_loop_of_the_java_guide_learns(tmp_path):
    guide = (ROOT / "docs/libraries.md").read_text()
    (tmp_path / "FirstLoop.java").write_text(blocks("java", guide)[0])
    result = run(["bash", "-c", re.search("`(java -cp .*?)`", guide)[1]], tmp_path, PATH=PATH)
    assert_learns([line.split()[0] for line in result.stdout.splitlines()])


@pytest.mark.long
def test_the_guides_groups_and_checkpoint_run(tmp_path):
    groups, checkpoint = (
        blocks("java", (ROOT / f"docs/{page}.md").read_text())[index]
        for page, index in (("guide-java-run", 0), ("libraries", 1))
    )
    (tmp_path / "Guide.java").write_text(
        """import ampparity.amp.*; import ampparity.training.*; import java.nio.file.Path;
        import java.util.*; import org.bytedeco.pytorch.StringTensorDict;
        import org.bytedeco.pytorch.TensorVector;
        class Guide { public static void main(String[] args) throws Exception {
          var model = ExportedModel.load(Path.of("model.safetensors"));
          var scaler = GradScaler.builder().build();
          Path file = Path.of("run.safetensors");
          long step = 7, batchesTaken = 9;"""
        f'{groups}{checkpoint} System.out.print(biases.size() + " " + progress.step()); }}}}'
    )
    export, java, _ = blocks("sh")[-1].splitlines()
    assert followed([export, java.replace("Example", "Guide")], tmp_path).endswith("1 7")


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")],
    ids=lambda page: str(page.relative_to(ROOT)),
)  # fmt: skip
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
