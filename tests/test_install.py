"""Installed outside the checkout, the command carries all that the demo needs, and the runtime no more."""

import json
import os
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
from pathlib import Path

import pytest
from playwright.sync_api import expect

from archives import ARCHIVES
from branchwise_serve.ports import claimable_port
from browsing import chromium
from calling import wait_for
from tiny import numbers

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy_and_its_console_answers(origin, backbone, tmp_path):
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

    port = claimable_port(0)
    command = [
        tmp_path / "env/bin/branchwise",
        "demo",
        f"--port={port}",
        f"backbone={backbone}",
        "train.steps=2",
    ]
    env = os.environ | {"BRANCHWISE_HOME": str(tmp_path / "home"), "PYTHONPATH": ""}
    log = tmp_path / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=tmp_path, env=env, stdout=file, stderr=file) as demo,
    ):
        try:
            wait_for(lambda: demo.poll() is not None or "Serving at" in log.read_text(), 600)
            assert '"model": "demo/1"' in log.read_text()
            with chromium() as browser:
                page = browser.new_page()
                page.goto(f"http://127.0.0.1:{port}")
                page.get_by_label("State", exact=True).fill("My parcel never came.")
                page.get_by_role("button", name="Ask").click()
                expect(page.locator(".answer h3")).to_have_text(["team", "urgency", "call"])
        finally:
            demo.terminate()
    assert demo.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["git", "folder, at its lowest versions"])
def test_the_small_runtime_installs_by_one_command_and_answers(origin, tmp_path):
    packages = [f"git+{ROOT.as_uri()}#subdirectory=runtime"]
    if origin != "git":
        declared = tomllib.loads((ROOT / "runtime/pyproject.toml").read_text())["project"]["dependencies"]
        packages = [f"{ROOT}/runtime[frames]", *(one.split(",")[0].replace(">=", "==") for one in declared)]
    venv.create(tmp_path / "env", with_pip=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", "--no-compile", *packages], check=True)
    installed = {path.name for path in tmp_path.glob("env/lib/*/site-packages/*")}
    assert "branchwise" in installed and not {"torch", "ray", "deepspeed", "mlflow"} & installed

    with tarfile.open(ARCHIVES / "onnx-1.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    script = """
import json, sys
from branchwise import Decider
decider = Decider.load("onnx")
requests = json.load(open("expected.json"))["requests"]
print(json.dumps(decider.decide_many([request | {"x_explain": True} for request in requests])))
if sys.argv[1] != "git":
    import pandas
    assert decider.decide_many(pandas.DataFrame({"text": ["a blue box"]}))["colour"].tolist() == ["blue"]
"""
    env = os.environ | {"PYTHONPATH": ""}
    printed = subprocess.check_output(
        [tmp_path / "env/bin/python", "-c", script, origin], cwd=tmp_path, env=env
    )
    stored = json.loads((tmp_path / "expected.json").read_text())["int8"]
    for response, expected in zip(json.loads(printed), stored, strict=True):
        for name, answer in expected["answers"].items():
            assert numbers(response["answers"][name]) == pytest.approx(numbers(answer), abs=0.02)
            assert "x_explanation" in response["answers"][name]
