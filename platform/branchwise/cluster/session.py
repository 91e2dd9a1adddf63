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
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, ClassVar

import psutil

from branchwise.cluster import ray_compat
from branchwise.errors import BranchwiseError, first_line
from branchwise.storage.home import home

logger = logging.getLogger(__name__)

# Logical CPUs beyond the real ones, so that workers and replicas never starve Ray Data's tasks.
SPARE_CPUS = 2
SECONDS_TO_DIE = 1
# Ray gives each of its processes a fixed time to start, which a busy machine can miss.
MAX_STARTS = 3

# Set in a submitted job, whose log then has its result on one line, after the mark.
JOB_VARIABLE = "BRANCHWISE_JOB"
RESULT_MARK = "Result: "
# 1 where Ray declares GPUs that the nodes lack, as in a rehearsal. Their work then runs on the CPU.
LOGICAL_GPUS = "BRANCHWISE_LOGICAL_GPUS"

# 1 in work that runs beside an endpoint, and in all that such work starts.
BACKGROUND = "BRANCHWISE_BACKGROUND"
IN_THE_BACKGROUND = {
    BACKGROUND: "1",
    "RAY_worker_niceness": "10",  # any nicer, and a busy endpoint would never let it finish
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "CUDA_VISIBLE_DEVICES": "",
}

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}
_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    "NCCL_SOCKET_IFNAME": socket.if_indextoname(1),
}
_FOR_A_COMMAND = {
    "RAY_worker_niceness": "0",  # by default Ray's workers give way to every other process on the machine
    "RAY_enable_worker_prestart": "0",  # it would start one for each core
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.3",  # by default it looks for the workers' end every 2 seconds
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}
# An endpoint shares its cores with Ray's own processes, which by default poll far more than it needs.
_FOR_SERVING = {
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    # A frozen ingress would otherwise keep its share of new connections for the whole time to drain.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
}


def has_logical_gpus() -> bool:
    return os.environ.get(LOGICAL_GPUS) == "1"


def is_in_the_background() -> bool:
    return os.environ.get(BACKGROUND) == "1"


def progress_interval() -> float:
    """Returns the seconds between progress updates. A log file gets a line now and then, and no redraws."""
    return 0.1 if sys.stderr.isatty() else 20


class Cluster:
    """The cluster at RAY_ADDRESS, which outlives the command. `resources.Capacity` sizes work for it."""

    is_embedded: ClassVar[bool] = False

    @staticmethod
    def current() -> "Cluster":
        """Returns the Ray that a command uses."""
        return Cluster() if os.environ.get("RAY_ADDRESS") else EmbeddedCluster()

    def cores(self) -> int:
        """Returns the cores that really compute, over all nodes."""
        import ray

        return int(ray.cluster_resources().get("CPU", 0))

    def is_alive(self) -> bool:
        return True

    def settings(self, serves: bool) -> dict[str, str]:
        """Returns the environment variables that Ray must find when it is imported."""
        return QUIET

    @contextmanager
    def session(self) -> Iterator[None]:
        import ray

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
            ray_compat.shut_down_quietly()


class EmbeddedCluster(Cluster):
    """A Ray that is started on this machine for the command. It stays on loopback."""

    is_embedded = True

    def cores(self) -> int:
        return super().cores() - SPARE_CPUS

    def is_alive(self) -> bool:
        # A signal to the whole process group ends it too, and a call to it would then hang.
        time.sleep(SECONDS_TO_DIE)
        return ray_compat.embedded_processes_are_alive()

    def settings(self, serves: bool) -> dict[str, str]:
        defaults = _FOR_A_COMMAND | _FOR_SERVING if serves else _FOR_A_COMMAND
        return QUIET | _LOOPBACK | {name: os.environ.get(name, value) for name, value in defaults.items()}

    @contextmanager
    def session(self) -> Iterator[None]:
        ray_compat.use_loopback_address()
        ray_compat.disable_cluster_services()
        earlier = set(psutil.Process().children(recursive=True))
        os.environ["BRANCHWISE_HOME"] = str(home())
        with tempfile.TemporaryDirectory(prefix="branchwise-") as folder:
            token = Path(folder) / "auth_token"
            token.write_text(os.urandom(32).hex())
            ray_compat.forget_token()
            try:
                with environment(RAY_AUTH_TOKEN_PATH=str(token)):
                    _start(earlier)
                    yield
            finally:
                _stop(earlier)
                ray_compat.forget_token()


@contextmanager
def connected(runs_actor_pools: bool = False, serves: bool = False) -> Iterator[None]:
    """Keeps Ray up inside the block. An embedded one is gone afterwards, however the block ends."""
    cluster = Cluster.current()
    os.environ.update(cluster.settings(serves))
    # Ray's core prints an error about Ray Data's own restartable actors at every start.
    is_quieted = runs_actor_pools and "RAY_BACKEND_LOG_LEVEL" not in os.environ
    with environment(RAY_BACKEND_LOG_LEVEL="fatal") if is_quieted else nullcontext():
        import ray

        with nullcontext() if ray.is_initialized() else cluster.session():
            yield


def _init(**options: Any) -> None:
    import ray

    ray_compat.disable_auto_init()
    # Ray takes SIGTERM over, and answers it with a native stack dump.
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
    finally:
        if callable(on_terminate) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)


def _start(earlier: set[psutil.Process]) -> None:
    """Starts an embedded Ray. What a failed start leaves is ended before the next."""
    cpus = ray_compat.machine_cores() + SPARE_CPUS
    for attempt in range(1, MAX_STARTS + 1):
        try:
            _init(address="local", num_cpus=cpus, include_dashboard=False)
            return
        except BranchwiseError:
            raise
        except Exception as error:  # Ray's timeout is a bare Exception
            if attempt == MAX_STARTS:
                raise BranchwiseError(
                    f"Ray did not start in {MAX_STARTS} attempts. If the machine is very busy or short of "
                    f"memory, try again when it is not. Ray said: {first_line(error)}"
                ) from None
            logger.warning("Ray did not start. Trying again.")
            _stop(earlier)


def _stop(earlier: set[psutil.Process]) -> None:
    # Listed first: once their parents are gone, busy workers can no longer be traced to us.
    started = list(set(psutil.Process().children(recursive=True)) - earlier)
    try:
        ray_compat.shut_down_quietly()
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


def unwrapped_error(error: BaseException) -> BranchwiseError | None:
    """Returns the Branchwise error that Ray wrapped on its way from a worker, if there is one."""
    from ray.exceptions import RayTaskError

    pending = [error]
    seen = set()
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
