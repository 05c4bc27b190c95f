import re

from tests.support import ROOT, amp_parity, run


def test_the_java_example_compiles_and_learns(tmp_path):
    source = re.search(r"```java\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    (tmp_path / "Example.java").write_text(source)
    classpath = amp_parity("classpath", cwd=tmp_path).stdout.strip()
    result = run(["java", "-cp", classpath, "Example.java"], tmp_path)
    assert result.returncode == 0, result.stderr
    losses = [float(line.split()[0]) for line in result.stdout.splitlines()]
    assert len(losses) == 100
    assert losses[-1] < losses[0] / 100
