"""A `Decider` in a long-lived process of its own: forks, memory, and a damaged cache of kernels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from branchwise.model.compute import Compute, has_int8
from branchwise.model.lanes import choose_lanes, size_pass
from branchwise.model.spec import DEFAULT_PACK_TOKENS

needs_int8 = pytest.mark.skipif(not has_int8(), reason="int8 needs AVX2")

FORKING = """
import os, signal, sys, threading, torch
from branchwise import Decider
torch.set_num_threads(2)
question = {"q": {"type": "noul", "instructions": "is the box red"}}
batches = [[{"state": "red box " * (k + n), "questions": question} for n in range(k)] for k in (1, 40)]
for precision in sys.argv[2:]:
    decider = Decider.load(sys.argv[1], precision=precision, cache_mb=0)
    answer = lambda: [r["answers"]["q"]["noul"] for batch in batches for r in decider.decide_many(batch)]
    expected = answer()
    threading.Thread(target=answer).start()
    if not (child := os.fork()):
        signal.alarm(120)
        os._exit(max(abs(a - b) for a, b in zip(answer(), expected)) > 1e-5)
    assert os.waitpid(child, 0)[1] == 0 and answer() == expected
"""
GROWING = """
import psutil, torch
from branchwise.model.projection import Projection
projection = Projection(torch.ones(64, 48), None)
for rows in range(1, 1200):
    projection(torch.ones(rows, 48))
    if rows in (400, 1199):
        print(psutil.Process().memory_info().rss / 2**20)
"""
COMPILING = """
from branchwise.model.int8.vectors import kernel
@kernel
def double(number):
    return 2 * number
print(double(21))
"""


def run(*arguments, **variables):
    env = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name} | variables
    done = subprocess.run([sys.executable, *map(str, arguments)], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_child_of_a_fork_answers_as_its_parent_does(backbone_of):
    precisions = ["fp32", "int8"] if has_int8() else ["fp32"]
    run("-c", FORKING, f"base:{backbone_of('bert')}", *precisions, OMP_NUM_THREADS="2")


def test_memory_levels_off_however_many_lengths_come():
    early, late = map(float, run("-c", GROWING))
    assert late - early < 50


@needs_int8
def test_a_damaged_cache_of_kernels_is_compiled_again(tmp_path):
    (script := tmp_path / "script.py").write_text(COMPILING)
    for suffix in (".nbc", ".nbi", None):
        assert run(script, NUMBA_CACHE_DIR=str(tmp_path / "cache")) == ["42"]
        if suffix:
            (file,) = Path(tmp_path / "cache").rglob(f"script*{suffix}")
            file.write_bytes(file.read_bytes()[:-40])


@pytest.mark.parametrize("cores", range(1, 65))
def test_a_full_pass_uses_every_core(cores, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    int8 = Compute(torch.device("cpu"), torch.float32, is_int8=True)
    rows = size_pass(int8, DEFAULT_PACK_TOKENS)
    lanes = choose_lanes(int8, rows)
    assert lanes.count == cores
    assert len(lanes.shares(rows)) % cores == 0
    assert [choose_lanes(int8, rows).count for rows in (20, 40, 512)] == [1, min(cores, 2), min(cores, 16)]

    for dtype in (torch.float32, torch.bfloat16):
        floats = Compute(torch.device("cpu"), dtype)
        # Each lane gets an equal number of torch's threads, so none may be left over.
        assert cores % choose_lanes(floats, size_pass(floats, DEFAULT_PACK_TOKENS)).count == 0
