"""Opening an archive of what a release stored."""

import fcntl
import json
import shutil
import sqlite3
import sys
import tarfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from branchwise import Decider
from tiny import numbers

ARCHIVES = Path(__file__).parents[1] / "formats"
# A version names its backbone's folder, so a home with such versions opens only where it was written.
HOME_IN_USE = Path("/tmp/branchwise-archived-home")


@contextmanager
def occupied(folder):
    """Empty, and for this process alone."""
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder)


@contextmanager
def unpacked(archive, root):
    """As the home and the working folder. Only its absolute paths change, in the two places that have any."""
    # MLflow remembers where a run's files are, and every copy of an archive has the same runs.
    if tracking := sys.modules.get("mlflow.tracking._tracking_service.utils"):
        tracking._artifact_repos_cache.clear()
    with tarfile.open(archive) as file:
        file.extractall(root, filter="data")

    def moved(file):
        return file.read_text().replace((root / "written-at").read_text(), str(root))

    with closing(sqlite3.connect(root / "home/mlflow.db")) as database:
        database.executescript(f"PRAGMA synchronous = OFF; {moved(root / 'registry.sql')}")
    for file in root.glob("home/runs/*/setup.json"):
        file.write_text(moved(file))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("BRANCHWISE_HOME", "BRANCHWISE_STORAGE"):
            patch.setenv(name, str(root / "home"))
        patch.chdir(root)
        yield root


def check_response(response, root, tolerance=1e-5):
    """Against the one that the archive's own release gave."""
    _, expected = json.loads((root / "expected.json").read_text())
    assert response.get("x_warnings") == expected.get("x_warnings")
    for name, answer in expected["answers"].items():
        assert numbers(response["answers"][name]) == pytest.approx(numbers(answer), abs=tolerance)
        assert response["answers"][name].get("x_action") == answer.get("x_action")


def stored_request(root):
    return json.loads((root / "expected.json").read_text())[0]


def check_answers(model, root, tolerance=1e-5):
    check_response(Decider.load(model).decide(stored_request(root)), root, tolerance)
