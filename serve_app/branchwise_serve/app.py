"""Building the Serve application and keeping it up."""

import logging
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ray import serve

from branchwise import runtime
from branchwise.errors import BranchwiseError, InputError
from branchwise.locate import Located
from branchwise.model.spec import EngineSettings
from branchwise_serve.ingress import Ingress, Listing
from branchwise_serve.replica import Replica

APP_NAME = "branchwise"
HOST = "127.0.0.1"
SDK_DEFAULT_MODEL = "jev-latest"

# Serve's default of 5 would cap every pack at five requests.
REQUESTS_A_REPLICA = 128
TARGET_REQUESTS_A_REPLICA = 16
QUEUED_REQUESTS = 1024
CORES_A_REPLICA = 4
CLUSTER_MAX_REPLICAS = 8


def claimable_port(port: int) -> int:
    """`port` if it is free, or any free one for 0."""
    try:
        with socket.create_server((HOST, port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: it is in use or reserved. Choose another --port."
        ) from error


def listings(models: Sequence[Located]) -> list[Listing]:
    """A name that several models could claim goes to the first of them."""
    taken: set[str] = set()
    result = []
    for model in models:
        if model.name in taken:
            raise InputError(f"Two of the models are called {model.name!r}. Serve each name once.")
        base = model.manifest.name
        wanted = [model.name, *([f"{base}@{model.alias}"] if model.alias else []), base, SDK_DEFAULT_MODEL]
        names = [name for name in dict.fromkeys(wanted) if name not in taken]
        taken.update(names)
        description = f"{model.name}, a decision model on {model.manifest.spec.backbone.name.rsplit('/')[-1]}"
        result.append(Listing(names, description, model.manifest.created.date().isoformat()))
    return result


def replica_options(num_models: int, max_replicas: int | None, cores: int, gpus: int) -> dict[str, Any]:
    """A replica takes one GPU where there are any. On one machine the replicas divide its cores."""
    if runtime.is_embedded():
        if gpus and num_models > gpus:
            raise InputError(f"Each model needs a GPU, and this machine has {gpus}. Serve fewer models.")
        max_replicas = max_replicas or max(1, (gpus or cores // CORES_A_REPLICA) // num_models)
        cpus = cores / (max_replicas * num_models)
    else:
        max_replicas, cpus = (
            max_replicas or CLUSTER_MAX_REPLICAS,
            1 if gpus else min(CORES_A_REPLICA, max(1, cores)),
        )
    return {
        "ray_actor_options": {"num_cpus": int(cpus) or round(cpus - 0.005, 2), "num_gpus": min(1, gpus)},
        "max_ongoing_requests": REQUESTS_A_REPLICA,
        "max_queued_requests": QUEUED_REQUESTS,
        "max_constructor_retry_count": 1,
        "autoscaling_config": {
            "min_replicas": 1,
            "max_replicas": max_replicas,
            "target_ongoing_requests": TARGET_REQUESTS_A_REPLICA,
            "look_back_period_s": 15,
            "upscale_delay_s": 5,
            "downscale_delay_s": 120,
        },
    }


def build(models: Sequence[Located], max_replicas: int | None, settings: EngineSettings) -> Any:
    options = replica_options(len(models), max_replicas, runtime.num_cores(), runtime.num_gpus())
    # Each replica gets a version number, never an alias, so those started later load the same weights.
    replicas = [
        serve.deployment(Replica, name=f"model-{number}", **options).bind(model.uri, settings)
        for number, model in enumerate(models)
    ]
    ingress = serve.deployment(
        Ingress, name="ingress", ray_actor_options={"num_cpus": 0}, max_ongoing_requests=4 * QUEUED_REQUESTS
    )
    return ingress.bind(listings(models), *replicas)


@contextmanager
def serving(
    models: Sequence[Located], port: int, settings: EngineSettings, max_replicas: int | None = None
) -> Iterator[str]:
    """Yields the endpoint's URL once it can answer. Needs a connection to Ray."""
    application = build(models, max_replicas, settings)
    logging.getLogger("ray.serve").disabled = True  # in this process only; replicas keep their log files
    serve.start(http_options={"host": HOST, "port": port})
    try:
        try:
            serve.run(application, name=APP_NAME)
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1]
            raise BranchwiseError(f"The endpoint did not start: {reason}") from None
        yield f"http://{HOST}:{port}"
    finally:
        serve.delete(APP_NAME)
