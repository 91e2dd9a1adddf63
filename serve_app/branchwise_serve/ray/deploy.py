"""Deploying the Serve application, and taking it down."""

import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any
from urllib.parse import urlsplit

from ray import serve

from branchwise.cluster import ray_compat
from branchwise.cluster.resources import live_nodes, wait_until
from branchwise.cluster.session import Cluster
from branchwise.errors import BranchwiseError, InputError
from branchwise.formats.decision_log import DecisionLog
from branchwise.storage.location import Location
from branchwise_serve.control.routes import Route
from branchwise_serve.observability.figures import Past
from branchwise_serve.ports import claimable_port, reserved
from branchwise_serve.ray import deploys
from branchwise_serve.ray.build import DRAIN_SECONDS, build, is_deployed
from branchwise_serve.settings import APP_NAME, ServeSettings
from branchwise_serve.shared_state import PAST, SharedState

READY_SECONDS = 60

logger = logging.getLogger(__name__)


def _find_cause(name: str, error: Exception) -> str:
    """Returns why a deploy failed. Serve's error names only the deployment; its status has the traceback."""
    application = serve.status().applications.get(name)
    deployments = application.deployments.values() if application else ()
    messages = [deployment.message for deployment in deployments if deployment.status == "DEPLOY_FAILED"]
    last_line = next(filter(None, messages), str(error)).strip().splitlines()[-1]
    return re.sub(r"^branchwise\.errors\.\w+: ", "", last_line)


def read_status(ingress: Any, seconds: float | None = None) -> Any:
    """Returns what `/status` does, with no key."""
    return ingress.status.remote().result(timeout_s=seconds)


def _wait_until_connected(ingress: Any) -> None:
    """Serve says that the replicas run a moment before an ingress has found them."""
    deadline = time.monotonic() + READY_SECONDS

    def is_connected() -> bool:
        models = read_status(ingress)["models"]
        return all(
            model["replicas"] and model.get("escalates_to", model)["replicas"] != 0 for model in models
        )

    while not is_connected():
        if time.monotonic() > deadline:
            raise BranchwiseError(
                "The ingress cannot reach the replicas. Let the nodes connect to each other on any port."
            )
        time.sleep(0.1)


def deploy(
    routes: Sequence[Route], port: int, settings: ServeSettings, name: str = APP_NAME
) -> tuple[str, Any]:
    """Returns the endpoint's URL and the ingress's handle, once it can answer. Needs a connection to Ray."""
    logging.getLogger("ray.serve").disabled = True  # in this process only; replicas keep their log files
    host = settings.host
    earlier = deploys.PORTS.read(name) if is_deployed(name) else None
    port = earlier if earlier and port in (0, earlier) else claimable_port(port, host)
    with nullcontext() if is_deployed(name) else reserved(port, host):
        built = build(routes, settings.model_copy(update={"port": port}), name)
        if not ray_compat.is_serve_up():
            serve.start(proxy_location="Disabled", logging_config={"enable_access_log": False})
        try:
            ingress = serve.run(built, name=name, route_prefix=None)
        except RuntimeError as error:
            raise BranchwiseError(f"The endpoint did not start: {_find_cause(name, error)}") from None
    if settings.min_replicas:
        _wait_until_connected(ingress)
    url_host = f"[{host}]" if ":" in host else host
    return f"{'https' if settings.tls_cert else 'http'}://{url_host}:{port}", ingress


@contextmanager
def serving(
    routes: Sequence[Route], port: int, settings: ServeSettings, name: str = APP_NAME
) -> Iterator[tuple[str, Any]]:
    """Deploys for the length of the block. A cluster's Serve is left as it was found."""
    was_up = ray_compat.is_serve_up()
    if is_deployed(name):
        raise InputError("The cluster has an endpoint already. To replace it, add --detach.")
    try:
        url, ingress = deploy(routes, port, settings, name)
        shared_state = ingress.shared_state.remote().result()
        # While a lone ingress restarts, the port looks free.
        with reserved(urlsplit(url).port or 0, settings.host):
            yield url, ingress
        lost_nodes = _find_lost_nodes(shared_state)
    finally:
        if Cluster.current().is_alive() and ray_compat.is_serve_up():
            with suppress(TimeoutError):  # Serve waits a minute, and a drain may take longer
                serve.delete(name)
            wait_until(lambda: not is_deployed(name), "end the requests in hand", DRAIN_SECONDS / 60)
            deploys.remove_all(name)  # where the last process could not
            if not (was_up or Cluster.current().is_embedded or serve.status().applications):
                serve.shutdown()
    if settings.decisions:
        _store_last_decisions(DecisionLog(Location(settings.decisions.location)), lost_nodes)


def _find_lost_nodes(shared_state: SharedState) -> list[str]:
    """Returns the nodes that have left the cluster, and on which an ingress ended abruptly."""
    if Cluster.current().is_embedded:
        return []
    past: Past = shared_state.read(PAST) or Past()
    living = {node["NodeManagerAddress"] for node in live_nodes()}
    return sorted({loss["node"] for loss in past.losses if loss["role"] == "ingress"} - living)


def _store_last_decisions(log: DecisionLog, lost_nodes: Sequence[str]) -> None:
    """Stores what ingresses left in this machine's journal. It fails only if a journal is out of reach."""
    try:
        log.store_journal()
    except (BranchwiseError, OSError) as error:
        logger.warning(
            "Warning: %s The last decisions are safe in %s. The next command that serves or reads the log "
            "stores them.",
            error,
            log.journal,
        )
    if lost_nodes:
        raise BranchwiseError(
            f"The cluster lost {', '.join(lost_nodes)}, and with it the journal of an ingress. Its last "
            f"decisions may be missing from {log.root}."
        )
