"""Connecting to Ray: the cluster at RAY_ADDRESS, or an embedded one that stays on loopback."""

import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from branchwise.errors import BranchwiseError
from branchwise.home import home

# Logical CPUs beyond the real ones, so that workers and replicas never starve Ray Data's tasks.
SPARE_CPUS = 2
SECONDS_TO_DIE = 1

# Set in a submitted job, whose log then has its result on one line, after the mark.
JOB_VARIABLE, RESULT_MARK = "BRANCHWISE_JOB", "Result: "
# 1 where Ray declares GPUs that the nodes lack, as in a rehearsal. Their work then runs on the CPU.
LOGICAL_GPUS = "BRANCHWISE_LOGICAL_GPUS"

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}
_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray reports even that statistics are off. Nothing listens on the discard port.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    "NCCL_SOCKET_IFNAME": socket.if_indextoname(1),
}
# An endpoint shares its cores with Ray's own processes, which by default outrank it and poll far more than
# it needs.
_FOR_SERVING = {
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
}


def is_embedded() -> bool:
    return not os.environ.get("RAY_ADDRESS")


def has_logical_gpus() -> bool:
    return os.environ.get(LOGICAL_GPUS) == "1"


def num_cores() -> int:
    """The cores that really compute, across the cluster."""
    import ray

    return int(ray.cluster_resources().get("CPU", 0)) - (SPARE_CPUS if is_embedded() else 0)


def is_alive() -> bool:
    """A signal to the whole process group ends an embedded Ray too, and a call to it would then hang."""
    from ray._private import worker

    if is_embedded():
        time.sleep(SECONDS_TO_DIE)
    return not is_embedded() or worker._global_node.remaining_processes_alive()


def progress_interval() -> float:
    """In seconds. A log file gets a line now and then in place of a redraw at each step."""
    return 0.1 if sys.stderr.isatty() else 20


@contextmanager
def connected(runs_actor_pools: bool = False, serves: bool = False) -> Iterator[None]:
    """Ray is up inside the block. An embedded one is gone afterwards, however the block ends."""
    os.environ.update(QUIET | (_LOOPBACK if is_embedded() else {}))
    if serves and is_embedded():
        os.environ.update(_FOR_SERVING | dict(os.environ))
    if runs_actor_pools:  # Ray's core prints an error about Ray Data's own restartable actors at every start
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    import ray

    if ray.is_initialized():
        yield
    elif is_embedded():
        with _embedded():
            yield
    else:
        try:
            _init(runtime_env={"env_vars": {LOGICAL_GPUS: "1"}} if has_logical_gpus() else None)
        except (ConnectionError, ray.exceptions.RayError) as error:
            raise BranchwiseError(
                f"Cannot connect to RAY_ADDRESS={os.environ['RAY_ADDRESS']}: {error} "
                "Unset it to use an embedded Ray."
            ) from None
        try:
            yield
        finally:
            _shut_down()


def _init(**options: Any) -> None:
    import ray
    from ray._private import auto_init_hook

    # Or any call after the shutdown, such as a half-read data set's finaliser, starts a Ray with no guards.
    auto_init_hook.enable_auto_connect = False
    # Ray takes SIGTERM over, and answers it with a native stack dump.
    on_terminate = signal.getsignal(signal.SIGTERM)
    ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
    if callable(on_terminate) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)


@contextmanager
def _embedded() -> Iterator[None]:
    from ray._private import ray_constants
    from ray._private.utils import get_num_cpus

    # Ray reads this from the environment on import, which may already have happened.
    ray_constants.ENABLE_RAY_CLUSTER = False
    real_home, earlier = str(Path.home()), set(psutil.Process().children(recursive=True))
    os.environ["BRANCHWISE_HOME"] = str(home())
    with tempfile.TemporaryDirectory(prefix="branchwise-") as ray_home:
        # Without this file in HOME, Ray's head asks three cloud metadata addresses where it is running.
        (Path(ray_home) / "ray_bootstrap_config.yaml").write_text("{}\n")
        token = Path(ray_home) / "auth_token"
        token.write_text(os.urandom(32).hex())
        try:
            with environment(RAY_AUTH_TOKEN_PATH=str(token)):
                with environment(HOME=ray_home):
                    _init(
                        address="local",
                        num_cpus=get_num_cpus() + SPARE_CPUS,
                        include_dashboard=False,
                        runtime_env={"env_vars": {"HOME": real_home}},
                    )
                yield
        finally:
            _stop(earlier)


def _shut_down() -> None:
    import ray

    # Ray's native core reports the tasks that this cuts short, straight to the descriptor.
    sys.stderr.flush()
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        ray.shutdown()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _stop(earlier: set[psutil.Process]) -> None:
    # Listed first: once their parents are gone, busy workers can no longer be traced to us.
    started = list(set(psutil.Process().children(recursive=True)) - earlier)
    try:
        _shut_down()
    finally:
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(started, timeout=5)


@contextmanager
def environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def own_error(error: BaseException) -> BranchwiseError | None:
    """The Branchwise error that Ray wrapped on its way from a worker, if there is one."""
    from ray.exceptions import RayTaskError

    pending, seen = [error], set()
    while pending:
        current = pending.pop()
        if not isinstance(current, BaseException) or id(current) in seen:
            continue
        seen.add(id(current))
        if isinstance(current, BranchwiseError) and not isinstance(current, RayTaskError):
            return current
        pending += [getattr(current, "cause", None), current.__cause__]  # type: ignore[list-item]
        pending += getattr(current, "worker_failures", {}).values()
    return None
