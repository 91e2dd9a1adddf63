"""The endpoints that someone has named here. A checkpoint that is not registered may call no other.

A checkpoint could otherwise send every state, and the key, to any address that its author chose.
"""

from branchwise.errors import InputError
from branchwise.formats.manifest import Manifest
from branchwise.storage import checksums
from branchwise.storage.location import Location, storage


def _find_mark(url: str) -> Location:
    return storage() / "endpoints" / checksums.digest({"url": url})[:32]


def allow_endpoint(url: str) -> None:
    _find_mark(url).write_bytes(url.encode())


def require_allowed(manifest: Manifest, name: str) -> None:
    endpoint = manifest.escalation and manifest.escalation.endpoint
    if endpoint and not _find_mark(endpoint.url).is_file():
        raise InputError(
            f"{name} would send states to {endpoint.url}, which nobody here has named. If you trust that "
            f"address, run `branchwise models escalate {name} DATA --to URL` with it. If not, add --stop."
        )
