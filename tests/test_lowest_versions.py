"""The model on the lowest versions that pyproject.toml allows, in an environment as bare as a GPU host."""

import json
import os
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from pages import ROOT

pytestmark = pytest.mark.slow

PYTHON = ".venv/lowest/bin/python"
# Together they would double the time.
LEFT_OUT = ("fits_in_4_gb", "full_limits", "any_history", "instruction_set", "bucketed_flex_path")


def run(*command):
    env = os.environ | {"PYTHONPATH": "", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    # The outer run's options, and kernels that another release of numba compiled.
    for name in ("MAKEFLAGS", "PYTEST", "PYTEST_ADDOPTS", "NUMBA_CACHE_DIR"):
        env.pop(name, None)
    return subprocess.run(command, cwd=ROOT, env=env, text=True, capture_output=True)


def read_output(*command):
    done = run(*command)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module", autouse=True)
def environment():
    read_output("make", ".venv/lowest/installed")


def test_the_environment_is_bare_and_at_the_lower_bounds():
    listed = json.loads(read_output(PYTHON, "-m", "pip", "list", "--format=json"))
    installed = {canonicalize_name(each["name"]): Version(Version(each["version"]).public) for each in listed}
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lowest = {
        canonicalize_name(requirement.name): Version(bound.version)
        for requirement in map(Requirement, declared)
        for bound in requirement.specifier
        if bound.operator == ">="
    }
    present = installed.keys() & lowest.keys()
    assert {"torch", "transformers", "peft", "pydantic"} <= present
    assert not {"ray", "mlflow", "deepspeed"} & present
    assert {name: installed[name] for name in present} == {name: lowest[name] for name in present}


def test_the_models_tests_pass():
    chosen = (
        "-k",
        f"not ({' or '.join(LEFT_OUT)})",
        "tests/library/model",
        "--ignore=tests/library/model/test_state_columns.py",  # it needs pandas and scikit-learn
        "tests/pins/test_pinned_model.py",
    )
    # A release that only warns would do so with every answer.
    read_output(PYTHON, "-m", "pytest", "--quiet", "-W", "error::UserWarning:pydantic.main", *chosen)


def test_a_hybrids_kernels_run_and_compile_in_that_torchs_triton():
    chosen = ("-m", "kernels", "-k", "hybrids and (answers or H100)", "tests/rehearsal/test_kernels.py")
    assert "2 passed" in read_output(PYTHON, "-m", "pytest", "--quiet", *chosen)


def test_the_gpu_tests_pass_when_rehearsed():
    assert " passed" in read_output("make", "test-gpu", f"GPU_PYTHON={PYTHON}", "PYTEST=--on-cpu -n 0")


def test_the_gpu_tests_fail_without_a_gpu():
    done = run("make", "test-gpu", f"GPU_PYTHON={PYTHON}")
    assert done.returncode != 0
    assert "CUDA does not start" in done.stderr


def test_the_gpu_benchmark_runs_when_rehearsed():
    shapes = "BENCH=--shapes tiny-hybrid tiny-encoder --repeats 1"
    assert read_output("make", "bench-gpu", f"GPU_PYTHON={PYTHON}", shapes).count("A training step") == 2
