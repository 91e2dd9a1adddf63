"""Installed outside the checkout, the command carries all that the demo needs."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy(origin, backbone, tmp_path):
    if origin == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    else:
        package = f"git+{ROOT.as_uri()}"
    venv.create(tmp_path / "env", with_pip=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--no-deps", package], check=True)
    # The dependencies are borrowed. The .pth files among them, which point at the checkout, are not read.
    (site_packages,) = tmp_path.glob("env/lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    command = [tmp_path / "env/bin/branchwise", "demo", "--exit", f"backbone={backbone}", "train.steps=2"]
    env = os.environ | {"BRANCHWISE_HOME": str(tmp_path / "home"), "PYTHONPATH": ""}
    assert '"model": "demo/1"' in subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
