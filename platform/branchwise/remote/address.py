"""Where an endpoint is. Recipes and manifests import this, so it needs no HTTP library."""

import ipaddress
import re
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

KEY_VARIABLE = "BRANCHWISE_TEACHER_KEY"
SDK_DEFAULT_MODEL = "jev-latest"
"""By this name the API's endpoints know their default model, whichever that is."""


@dataclass(frozen=True)
class Endpoint:
    """A System One endpoint, and the limits on calls to it."""

    url: str
    model: str | None = None
    rate: float | None = None
    timeout: float = 120


def is_url(text: object) -> bool:
    return str(text).lower().startswith(("http://", "https://"))


def find_root(url: str) -> str:
    """Returns the URL without a route of the API. It raises a ValueError for one that cannot be stored."""
    parts = urlsplit(url)
    # A password with a slash in it would pass for a port and a path.
    if parts.query or re.search(r"//([^/]*|[^/]*:.*[^/])@", url):
        raise ValueError(f"the URL is stored, so it can hold no secret. Set {KEY_VARIABLE}")
    if not (is_url(url) and parts.hostname and parts.port != 0):
        raise ValueError("give the endpoint's root, as in http://127.0.0.1:8000")
    return url.rstrip("/").removesuffix("/systemone").removesuffix("/v1")


def is_loopback(url: str) -> bool:
    host = str(urlsplit(url).hostname)
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
