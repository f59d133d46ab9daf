"""Runs the JUnit tests of the front's pools, which need no TorchServe and no real time."""

import subprocess
from pathlib import Path

import pytest

from servekit.front.build import SOURCES, compiled_jar
from servekit.server.launch import find_java

JUNIT = Path("/usr/share/java/junit4.jar")
TESTS = Path(__file__).with_name("pools")

pytestmark = pytest.mark.skipif(not JUNIT.exists(), reason="needs junit4, which .ci/run installs")


@pytest.mark.parametrize("name", sorted(path.stem for path in TESTS.glob("*Test.java")))
def test_junit(name, tmp_path):
    sources = sorted([*SOURCES.glob("pools/*.java"), *TESTS.glob("*.java")])
    (jar := tmp_path / "tests.jar").write_bytes(compiled_jar(find_java(), JUNIT, sources, {}))
    runner = ["org.junit.runner.JUnitCore", f"servekit.front.pools.{name}"]
    command = [find_java(), "-cp", f"{jar}:{JUNIT}", *runner]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
