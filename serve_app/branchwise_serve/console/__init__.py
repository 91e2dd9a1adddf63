"""The console and the API's page: static files, which call the endpoint's own routes from the browser."""

from dataclasses import dataclass
from pathlib import Path

from starlette.responses import Response

_STATIC = Path(__file__).with_name("static")
_PATHS = {"index.html": "/", "docs.html": "/docs"}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# With trusted types required and none allowed, the browser refuses every way to turn a string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


@dataclass(frozen=True)
class StaticFile:
    content: bytes
    media_type: str

    async def respond(self, call: object) -> Response:
        return Response(self.content, media_type=self.media_type, headers=_HEADERS)


def pages() -> dict[str, StaticFile]:
    """Returns each file by its route. None holds anything of the endpoint's, so none needs a key."""
    return {
        _PATHS.get(file.name, f"/console/{file.name}"): StaticFile(file.read_bytes(), _TYPES[file.suffix])
        for file in _STATIC.iterdir()
        if file.suffix in _TYPES
    }
