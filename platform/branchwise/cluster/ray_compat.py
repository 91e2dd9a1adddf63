"""Everything that touches Ray's internals. Check each function here before moving to a new Ray release.

Ray is imported inside the functions, since it reads its settings from the environment on import.
"""

import logging
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from branchwise.errors import BranchwiseError

# The resource that Ray gives to the head node alone.
ON_THE_HEAD = {"node:__internal_head__": 0.001}


def _patch(module: Any, name: str, value: Any) -> None:
    """Replaces a name in one of Ray's modules. Plain assignment would say nothing if Ray had dropped it."""
    if not hasattr(module, name):
        owner = getattr(module, "__name__", type(module).__name__)
        raise BranchwiseError(
            f"This release of Ray has no {owner}.{name}. Install the one that Branchwise requires."
        )
    setattr(module, name, value)


def disable_auto_init() -> None:
    """Stops a call after shutdown, such as a half-read data set's finaliser, starting an unguarded Ray."""
    from ray._private import auto_init_hook

    _patch(auto_init_hook, "enable_auto_connect", False)


def use_loopback_address() -> None:
    """Keeps Ray on loopback. It reads this from the environment on import, which may have happened."""
    from ray._private import ray_constants

    _patch(ray_constants, "ENABLE_RAY_CLUSTER", False)


def disable_cluster_services() -> None:
    """Keeps Ray from starting the processes that only a lasting cluster needs.

    Among them is the dashboard's, which would ask three cloud metadata addresses where it is running.
    """
    from ray._private import node, services

    def start_sentinel(self: Any) -> None:
        """A signal to the whole group ends this process at once, while Ray's own linger and take no work."""
        process = services.start_ray_process(["sleep", "infinity"], "log_monitor", self.kernel_fate_share)
        self.all_processes["log_monitor"] = [process]

    for service in ("start_api_server", "start_monitor"):
        _patch(node.Node, service, lambda *_, **__: None)
    _patch(node.Node, "start_log_monitor", start_sentinel)


def disable_helper_actors(trainer: Any) -> None:
    """Keeps a trainer on an embedded Ray from starting actors that only serve data sets and autoscaling.

    Nor does it need the one that frees its resources if the driver dies, since that Ray then ends too.
    """
    import ray
    from ray.train.v2._internal.callbacks import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2._internal.execution.controller import TrainController
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

    class AlreadyScaled(FixedScalingPolicy):
        def after_controller_start(self, train_run_context: Any) -> None: ...

        def _maybe_send_resource_request(self) -> None: ...

    def run(callbacks: list[Any], **options: Any) -> Any:
        needless = DatasetsCallback | PlacementGroupCleanerCallback
        kept = [callback for callback in callbacks if not isinstance(callback, needless)]
        options |= {"callbacks": kept, "scaling_policy": AlreadyScaled(trainer.scaling_config)}
        # It inherits Ray Train's settings. Given an environment of its own, it would import Ray twice.
        controller = ray.remote(num_cpus=0)(TrainController).remote(**options)
        ray.get(controller.run.remote())
        return ray.get(controller.get_result.remote())

    _patch(trainer, "_initialize_and_run_controller", run)


def forget_token() -> None:
    """Clears the token that Ray caches in this process, so that the next cluster can have its own."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()


def listen_on_node_address_only() -> None:
    """Binds a replica to its node's address. Call it from the constructor, before Serve opens the port.

    Serve binds each replica's gRPC server to every interface and has no setting for it. Callers dial the
    node's own address, which for an embedded Ray is loopback.
    """
    import ray
    from ray._common.network_utils import build_address
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    address = build_address(ray.util.get_node_ip_address(), 0)
    _patch(replica, "add_port_to_grpc_server", lambda server, _: add_port_to_grpc_server(server, address))


def machine_cores() -> int:
    """Returns this machine's number of cores, within a container's limit."""
    from ray._private.utils import get_num_cpus

    return int(get_num_cpus())


def machine_memory() -> int:
    """Returns this machine's memory in bytes, within a container's limit."""
    from ray._common.utils import get_system_memory

    return int(get_system_memory())


def embedded_processes_are_alive() -> bool:
    from ray._private import worker

    return bool(worker._global_node.remaining_processes_alive())


def is_serve_up() -> bool:
    from ray.serve.context import _get_global_client
    from ray.serve.exceptions import RayServeException

    try:
        return _get_global_client() is not None
    except RayServeException:
        return False


class RayStore:
    """One namespace of Ray's own store, which lasts as long as the cluster. Its members are Ray's actors."""

    def __init__(self, name: str) -> None:
        from ray.exceptions import RayError

        self.name = name
        self.outage: type[Exception] = RayError

    @property
    def _kv(self) -> Any:
        from ray.experimental import internal_kv

        return internal_kv

    def put(self, key: str, value: Any) -> None:
        self._kv._internal_kv_put(key, pickle.dumps(value), namespace=self.name)

    def read(self, key: str) -> Any:
        value = self._kv._internal_kv_get(key, namespace=self.name)
        return pickle.loads(value) if value else None

    def read_all(self, prefix: str) -> dict[str, Any]:
        """A key that goes meanwhile is left out."""
        keys = [key.encode() for key in self.keys(prefix)]
        found = self._kv.internal_kv_get_gcs_client().internal_kv_multi_get(keys, self.name.encode())
        return {key.decode(): pickle.loads(value) for key, value in found.items()}

    def keys(self, prefix: str) -> list[str]:
        return [key.decode() for key in self._kv._internal_kv_list(prefix, namespace=self.name)]

    def remove(self, key: str) -> None:
        self._kv._internal_kv_del(key, namespace=self.name)

    def identify(self) -> tuple[str, str]:
        """Returns this actor's name, and its node's address. Serve's names end in # and the replica's id."""
        import ray

        return str(ray.get_runtime_context().get_actor_name()), ray.util.get_node_ip_address()

    def list_living(self) -> set[str]:
        """Returns the actors' names. Serve never restarts an actor, so a name goes with it."""
        import ray

        return {actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)}


def silence_job_client() -> None:
    for name in ("dashboard.modules.dashboard_sdk", "dashboard.modules.job.sdk", "_private.runtime_env"):
        logging.getLogger(f"ray.{name}").setLevel(logging.ERROR)


def shut_down_quietly() -> None:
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
