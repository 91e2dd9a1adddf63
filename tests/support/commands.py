"""Running the real command in a process of its own."""

import subprocess
import sys

COMMAND = [sys.executable, "-m", "branchwise_cli"]


def branchwise(*arguments, status=0, **options):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def shell(commands):
    done = subprocess.run(["bash", "-eo", "pipefail", "-c", commands], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout
