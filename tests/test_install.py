"""Installed outside the checkout, the command carries all that the demo and its console need."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from playwright.sync_api import expect

from branchwise_serve.ports import claimable_port
from browsing import chromium
from calling import wait_for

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
