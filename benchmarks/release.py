"""The released code, to measure against."""

import os
import subprocess
from pathlib import Path

RELEASE = "eceec83"
PACKAGES = ("platform", "pipelines", "serve_app")


def checked_out(folder: Path) -> str:
    """Writes the release into the folder, and returns the PYTHONPATH that runs it."""
    command = ["git", "archive", RELEASE, *PACKAGES]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, check=True)
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return os.pathsep.join(str(folder / package) for package in PACKAGES)
