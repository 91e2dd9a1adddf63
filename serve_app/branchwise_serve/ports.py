"""Making sure that an endpoint's port is its own. Ingresses share one, so two endpoints could as well."""

import random
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from branchwise.errors import InputError
from branchwise_serve.settings import LOOPBACK

# Above the ports of Ray's workers, and below those that Linux hands out by itself. Any connection could take
# one of those before the ingress has started.
QUIET_PORTS = range(20_000, 32_768)
MAX_TRIES = 20


def claimable_port(port: int, host: str = LOOPBACK) -> int:
    """Returns `port` if it is free, or any free one for 0."""
    if not port:
        for candidate in random.SystemRandom().sample(QUIET_PORTS, MAX_TRIES):
            with suppress(InputError):
                return claimable_port(candidate, host)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port."
        ) from error


@contextmanager
def reserved(port: int, host: str) -> Iterator[None]:
    """Keeps other commands off the port while no ingress has it open. A crash leaves no mark behind."""
    with socket.socket(socket.AF_UNIX) as mark:
        try:
            mark.bind(f"\0branchwise {host} {port}")
        except OSError:
            raise InputError(f"Another endpoint has port {port}. Choose another --port.") from None
        yield
