"""The tutorial's `run`, against another checkout's. It exits with status 1 if the target is missed.

The two take turns, each time in a new home and with the recipe of their own `init`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from timing import seconds, verdict

ROOT = Path(__file__).parents[1]
PACKAGES = ("platform", "pipelines", "serve_app", "cli")
COMMAND = [sys.executable, "-m", "branchwise_cli"]
MAX_TIME = 0.5


def time_run(checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(ROOT / "docs" / "tickets.csv", folder)
        path = os.pathsep.join(str(checkout.resolve() / package) for package in PACKAGES)
        env = os.environ | {"PYTHONPATH": path, "BRANCHWISE_HOME": f"{folder}/home"}

        def call(*arguments: str) -> bytes:
            done = subprocess.run([*COMMAND, *arguments], cwd=folder, env=env, capture_output=True)
            if done.returncode:
                sys.exit(done.stderr.decode())
            return done.stdout

        Path(folder, "tickets.yaml").write_bytes(call("init", "tickets.csv"))
        return seconds(lambda: call("run", "tickets.yaml"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, required=True, metavar="FOLDER", help="The other checkout.")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    times = [(time_run(ROOT), time_run(arguments.against)) for _ in range(arguments.repeats)]
    own, other = map(median, zip(*times, strict=True))
    print(f"The tutorial's run: {own:.1f} seconds, against {other:.1f}")
    return int(not verdict("Time", [mine / theirs for mine, theirs in times], max_value=MAX_TIME))


if __name__ == "__main__":
    sys.exit(main())
