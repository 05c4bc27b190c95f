"""python -m tests.java.checked_build [MAVEN_FLAG ...]: Spotless, Error Prone, the build and JUnit.

The jars go into amp-parity's cache, so that the Python tests need not build them again.
"""

import re
import shutil
import sys

from parity_tests.errors import CouldNotRun
from parity_tests.processes.java_build import Build
from tests.support import ROOT


def main(flags):
    build = Build()
    for target in ROOT.glob("java/*/target"):
        shutil.rmtree(target)  # or classes that Error Prone has never seen would count as built
    ran = build.run_maven(ROOT, "--no-transfer-progress", "-Plint,benchmarks", *flags)
    if ran.returncode != 0:
        sys.exit(ran.stdout)
    print(*re.findall(r"Tests run: .* -- in .*", ran.stdout), sep="\n")
    if Build().folder == build.folder:  # or a source was edited meanwhile
        with build.lock:
            build.keep(ROOT)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except CouldNotRun as error:
        sys.exit(str(error))
