"""The Triton kernels that each card would get. These need Triton, and take minutes."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cards import CARDS

pytestmark = pytest.mark.kernels


def run_program(program, *arguments, **variables):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""} | variables
    command = [sys.executable, Path(__file__).with_name(program), *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


@pytest.fixture(scope="module")
def compiled(request):
    """By compute capability, since cards of one capability get the same kernels."""
    names = [
        item.callspec.params["name"] for item in request.session.items if "compiled" in item.fixturenames
    ]
    one_of_each = {CARDS[name].capability: name for name in names}
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        yield {kind: threads.submit(run_program, "compiling.py", name) for kind, name in one_of_each.items()}


@pytest.mark.parametrize("name", CARDS)
def test_every_kernel_leaves_some_of_the_cards_shared_memory_spare(compiled, name):
    card = CARDS[name]
    cases = compiled[card.capability].result()
    print(f"\n{name}, of {card.shared_memory:,} bytes")
    for case in cases:
        print("  {case:9} forward {forward:7,}  backward {backward:7,}".format(**case))
    assert len(cases) == 8
    assert not [case for case in cases if max(case["forward"], case["backward"]) >= card.shared_memory]


def test_the_kernels_give_the_references_answers_and_no_request_waits_for_one():
    (result,) = run_program("interpreting.py", TRITON_INTERPRET="1")
    print(f"\n{result}")
    assert max(result["gap"], result["gradient_gap"]) < 1e-5
    assert (result["kernels"], result["late_kernels"]) == (3, 0)


def test_passes_go_on_while_another_thread_compiles():
    """Much of the compiler's state belongs to the whole process."""
    (result,) = run_program("overlapping.py")
    assert result["passes"] > 1
    assert not result["failures"]


def test_a_hybrids_kernels_and_graphs_give_the_references_answers():
    (result,) = run_program("scanning.py", TRITON_INTERPRET="1")
    print(f"\n{result}")
    assert max(result["gap"], result["trees_gap"]) < 1e-5
    assert result["checks"] == [True, True] and result["graphs"] and result["reused"]


@pytest.mark.parametrize("name", {card.capability: name for name, card in CARDS.items()}.values())
def test_a_hybrids_kernels_fit_each_cards_shared_memory(name):
    cases = run_program("compiling_scan.py", name)
    print(f"\n{name}: {cases}")
    assert [len(case["sizes"]) for case in cases] == [4, 4]
    assert max(size for case in cases for size in case["sizes"].values()) < CARDS[name].shared_memory
