"""Without a GPU these tests fail, unless `--on-cpu` asks to rehearse them."""

import os

import pytest

from branchwise.errors import BranchwiseError
from branchwise.model.compute import start_cuda
from branchwise.model.encoder import attention
from branchwise.model.tree import network
from branchwise.model.tree.engine import runners
from recording import with_graphs


def pytest_addoption(parser):
    parser.addoption("--on-cpu", action="store_true", help="rehearse the GPU tests, with no compiled kernel")


def pytest_sessionstart(session):
    if session.config.getoption("--on-cpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    try:
        start_cuda()
    except BranchwiseError as error:
        raise pytest.UsageError(f"{error} To rehearse on a CPU: make test-gpu PYTEST=--on-cpu") from None


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """A CPU that stands in pads its passes and replays them as a GPU does, but has no Triton kernel."""
    if not request.config.getoption("--on-cpu"):
        return "cuda"
    with_graphs(monkeypatch, "cpu")
    monkeypatch.setitem(network.ATTENTION, "cpu", network.ATTENTION["cuda"])
    monkeypatch.setattr(attention, "pads_attention", lambda device: True)
    monkeypatch.setattr(runners, "check_scan", lambda *_: False)
    return "cpu"
