"""An embedded Ray whose start runs out of time."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# Ray's processes really start. Only its wait for them fails, with the bare Exception that Ray raises.
SLOW_STARTS = """
import os, signal, sys
import psutil
from branchwise import BranchwiseError
from branchwise.cluster import session

os.environ.update(session.EmbeddedCluster().settings(serves=False))
import ray
from ray._private import services

failures, get_node = int(sys.argv[1]), services.get_node

def time_out(*arguments):
    global failures
    if (failures := failures - 1) >= 0:
        raise Exception("The current node timed out during startup.")
    return get_node(*arguments)

services.get_node = time_out
signal.signal(signal.SIGTERM, own := lambda *_: None)
try:
    with session.connected():
        raylets = [child for child in psutil.Process().children() if child.name() == "raylet"]
        print(ray.get(ray.remote(lambda: "It works").remote()), "with", len(raylets), "raylet.")
except BranchwiseError as error:
    print(error)
assert not psutil.Process().children(recursive=True)
assert signal.getsignal(signal.SIGTERM) is own
"""


@pytest.mark.parametrize(
    ("failures", "printed"), [(1, "It works with 1 raylet."), (3, "Ray did not start in 3 attempts.")]
)
def test_a_start_that_times_out_is_tried_again_and_leaves_nothing_behind(failures, printed):
    done = subprocess.run(
        [sys.executable, "-c", SLOW_STARTS, str(failures)], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert done.stdout.startswith(printed)
