"""The checks. Each returns what it found, or raises an error that says what to do."""

import os
import platform
import shutil
import subprocess
import uuid
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import ray

from branchwise.cluster import session
from branchwise.cluster.resources import Capacity, NodeGroup, Resources, count_capacity, live_nodes, on_node
from branchwise.cluster.sharing import require_tracking_server
from branchwise.errors import BranchwiseError, first_line
from branchwise.storage.location import STORAGE_VARIABLE, Location, storage
from branchwise_pipelines.doctor import Finding
from branchwise_pipelines.recipe.schema import Recipe

# The releases that Branchwise is tested with, as pyproject.toml bounds them.
SUPPORTED = {
    "ray": ">=2.61,<2.62",
    "torch": ">=2.11,<2.14",
    "transformers": ">=5.17,<5.28",
    "peft": ">=0.22,<0.23",
    "deepspeed": ">=0.20,<0.21",
    "mlflow": ">=3.18,<4",
    "pydantic": ">=2.12.2,<3",
    "pyarrow": ">=20",
}
NODE_SECONDS = 900


def checked(node: str, name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(node, name, True, check())
    except Exception as error:
        cause = session.unwrapped_error(error) or error
        is_expected = isinstance(cause, BranchwiseError)
        return Finding(node, name, False, str(cause) if is_expected else f"{type(cause).__name__}: {cause}")


def installed() -> dict[str, str]:
    versions = {package.name.lower(): package.version for package in metadata.distributions() if package.name}
    return {"python": platform.python_version()} | {name: versions.get(name, "missing") for name in SUPPORTED}


def _versions(drivers: dict[str, str]) -> str:
    from packaging.specifiers import SpecifierSet

    versions = installed()
    for name, bounds in SUPPORTED.items():
        if versions[name] == "missing" or versions[name] not in SpecifierSet(bounds, prereleases=True):
            raise BranchwiseError(f"{name} is {versions[name]}. Run: pip install '{name}{bounds}'")
    for name, version in versions.items():
        if version.partition("+")[0] != drivers[name].partition("+")[0]:
            raise BranchwiseError(
                f"{name} is {version}, and {drivers[name]} on the head. Use one image for all."
            )
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _compiler(has_gpus: bool) -> str:
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if not (compiler and shutil.which("ninja")):
        if not has_gpus:
            return "none, and CPU nodes need none"
        raise BranchwiseError(
            "DeepSpeed and FlexAttention build kernels with c++ and ninja, and one is not on PATH. Run: "
            "apt-get install g++ ninja-build"
        )
    output = subprocess.run([compiler, "--version"], capture_output=True, text=True, check=True).stdout
    return output.split("\n")[0]


def _gpus(declared: int, may_be_logical: bool) -> str:
    if not declared:
        return "none"
    # Ray may hide every GPU from a task that holds none. An operator's own choice of cards stays.
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        del os.environ["CUDA_VISIBLE_DEVICES"]
    import torch

    count = torch.cuda.device_count()
    if count >= declared:
        _compile_a_kernel()
        return ", ".join(torch.cuda.get_device_name(number) for number in range(count))
    if may_be_logical:
        return f"{declared} logical"
    raise BranchwiseError(
        f"Ray declares {declared} and torch {torch.__version__} finds {count}, so GPU work would fail. "
        "Install the NVIDIA driver and a CUDA build of torch, and give the container its GPUs. For a "
        "rehearsal, add --logical-gpus."
    )


def _compile_a_kernel() -> None:
    import torch

    from branchwise.model.compute import start_cuda

    start_cuda()
    try:
        kernel = torch.compile(lambda x: x.sin() + 1, fullgraph=True)
        kernel(torch.ones(8, device="cuda")).sum().item()
    except Exception as error:
        reason = first_line(error)
        raise BranchwiseError(
            f"Triton cannot build a kernel: {reason} It needs gcc and Python.h. Run: apt-get install gcc "
            "python3-dev"
        ) from None


def _storage(mark: Location, only_serves: bool) -> str:
    location = storage()
    if location != mark.parent:
        raise BranchwiseError(
            f"It is {location} here, and {mark.parent} on the head. Set {STORAGE_VARIABLE} to one URI."
        )
    if not mark.is_file():
        raise BranchwiseError(
            f"It cannot see what the head wrote to {location}. Set {STORAGE_VARIABLE} to a shared URI."
        )
    if only_serves:
        return f"reads {location}"
    location.check_is_writable()
    return f"reads and writes {location}"


def _registry(drivers: str | None) -> str:
    from branchwise.registry.runs import reported
    from branchwise.registry.versions import Registry

    registry = Registry()
    if os.environ.get("MLFLOW_TRACKING_URI") != drivers:
        raise BranchwiseError(
            "MLFLOW_TRACKING_URI differs from the head's. Set it to one server on every node."
        )
    with reported():
        registry.client.search_registered_models(max_results=1)
    return f"reads {drivers or 'the embedded registry'}"


def _inputs(recipe: Recipe) -> str:
    from branchwise_pipelines.ingest.sources import list_inputs
    from branchwise_pipelines.recipe.model import describe_model

    backbone = describe_model(recipe)[0].backbone
    return f"finds {len(list_inputs(recipe))} inputs, and {backbone.pinned_name}"


def _phases(recipe: Recipe, workers: int, workers_here: int, serves: bool) -> str:
    from branchwise_pipelines.doctor.recipe_phases import try_phases

    return try_phases(recipe, workers, workers_here, serves)


def _count_workers(node: Resources, recipe: Recipe) -> int:
    workers = Capacity.of_cluster("training").workers(recipe.train.workers)
    return min(workers.count, count_capacity([NodeGroup(node, 1)], workers.each))


def _phases_check(recipe: Recipe, node: Resources) -> dict[str, Callable[[], str]]:
    """Returns the node's `phases` check, or none if it neither trains nor serves, as with a head."""
    workers = Capacity.of_cluster("training").workers(recipe.train.workers)
    workers_here = _count_workers(node, recipe)
    serving = Capacity.of_cluster("serving")
    replica = serving.placement | {"GPU" if serving.usual("GPU") else "CPU": 1}
    serves = bool(count_capacity([NodeGroup(node, 1)], replica))
    if not (workers_here or serves):
        return {}
    return {"phases": partial(_phases, recipe, workers.count, workers_here, serves)}


def _examine(node: str, checks: dict[str, Callable[[], str]]) -> list[Finding]:
    findings: dict[str, Finding] = {}
    for name, check in checks.items():
        if name != "phases" or findings["recipe"].passed:  # or it would only repeat that one's fault
            findings[name] = checked(node, name, check)
    return list(findings.values())


def _leave(mark: Location) -> str:
    mark.write_bytes(b"")
    return str(mark.parent)


def _one_registry() -> str:
    require_tracking_server()
    return "one for all nodes"


def _resources(recipe: Recipe | None) -> str:
    workers = Capacity.of_cluster("training").workers(recipe.train.workers if recipe else None, must_fit=True)
    return f"room for {workers.count} workers, each with {int(workers.each.get('GPU', 0))} GPU"


def examine(recipe: Recipe | None, may_be_logical: bool) -> list[Finding]:
    """Runs the checks on the cluster and on each node that is running. Needs a connection to Ray."""
    mark = storage() / f".probe-{uuid.uuid4().hex}"
    versions = installed()
    tracking = os.environ.get("MLFLOW_TRACKING_URI")
    stored = checked("cluster", "storage", partial(_leave, mark))
    findings = [
        stored,
        checked("cluster", "registry", _one_registry),
        checked("cluster", "resources", lambda: _resources(recipe)),
    ]
    asked: dict[Any, str] = {}
    for node in live_nodes():
        gpus = int(node["Resources"].get("GPU", 0))
        name = node["NodeManagerAddress"]
        only_serves = "serving" in node["Resources"] and "training" not in node["Resources"]
        checks: dict[str, Callable[[], str]] = {
            "versions": partial(_versions, versions),
            "compiler": partial(_compiler, bool(gpus)),
            "gpus": partial(_gpus, gpus, may_be_logical),
            "registry": partial(_registry, tracking),
        }
        if stored.passed:
            checks["storage"] = partial(_storage, mark, only_serves)
        if recipe:
            checks["recipe"] = partial(_inputs, recipe)
            checks |= _phases_check(recipe, node["Resources"])
        task = ray.remote(max_calls=1, max_retries=0, **on_node(node["NodeID"]))(_examine)
        asked[task.remote(name, checks)] = name
    if recipe and not any(_count_workers(node["Resources"], recipe) for node in live_nodes()):
        note = "not tried, since no training node is running. `run` tries them before its first step"
        findings.append(Finding("cluster", "phases", True, note))
    ray.wait(list(asked), num_returns=len(asked), timeout=NODE_SECONDS)
    for answer, name in asked.items():
        try:
            findings += ray.get(answer, timeout=1)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().split("\n")[-1]
            detail = f"It ran no checks: {cause} Start it from the head's image."
            if isinstance(error, ray.exceptions.GetTimeoutError):
                detail = f"Its checks took over {NODE_SECONDS} s. See its logs."
            findings.append(Finding(name, "node", False, detail))
    if stored.passed:
        mark.remove()
    return findings
