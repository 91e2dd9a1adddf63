"""Reading a request off the wire, and the two error bodies that the official SDKs understand."""

import gzip
import io
import sys
import zlib
from typing import Any

from fastapi import Request as HttpRequest
from pydantic import ValidationError

from branchwise.contract.content import MAX_BODY_BYTES, load_json
from branchwise.contract.requests import IMAGES_UNSUPPORTED, WireRequest
from branchwise.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_DECOMPRESSORS: dict[str, Any] = {"gzip": gzip.open, "zstd": zstd.open}


class Refusal(Exception):
    def __init__(self, status: int, detail: Any) -> None:
        self.status = status
        self.detail = detail


def refusal(status: int, error_type: str, message: str) -> Refusal:
    return Refusal(status, {"error_type": error_type, "message": message})


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise refusal(413, "request_too_large", f"The body is over {MAX_BODY_BYTES // 2**20} MiB. Send less.")


async def read_body(http: HttpRequest) -> tuple[bytes, str]:
    """The body as sent, and its content encoding."""
    content_type = http.headers.get("content-type", "application/json").partition(";")[0].strip().lower()
    encoding = http.headers.get("content-encoding", "").strip().lower() or "identity"
    if content_type == "multipart/form-data":
        raise refusal(400, "api_usage_error", "Images are unsupported. Send the request as JSON.")
    if content_type != "application/json":
        raise refusal(415, "unsupported_media_type", "Send the header Content-Type: application/json.")
    if encoding not in ("identity", *_DECOMPRESSORS):
        raise refusal(415, "unsupported_media_type", "Send the body plain, or compressed with zstd or gzip.")
    _check_size(int(http.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        _check_size(len(body))
    return bytes(body), encoding


def parse(body: bytes, encoding: str) -> WireRequest:
    if encoding in _DECOMPRESSORS:
        try:
            with _DECOMPRESSORS[encoding](io.BytesIO(body)) as stream:
                body = stream.read(MAX_BODY_BYTES + 1)
        except (OSError, EOFError, zlib.error, zstd.ZstdError):
            raise refusal(400, "api_usage_error", f"The body is not valid {encoding}.") from None
        _check_size(len(body))
    try:
        return WireRequest.model_validate(load_json(body))
    except InputError as error:
        raise Refusal(422, [{"loc": ["body"], "msg": str(error), "type": "json_invalid"}]) from None
    except ValidationError as error:
        faults = error.errors()
        if faults[0]["type"] == IMAGES_UNSUPPORTED:
            raise refusal(400, "api_usage_error", faults[0]["msg"]) from None
        # Without pydantic's `input`, which would echo the caller's data.
        detail = [
            {"loc": ["body", *fault["loc"]], "msg": fault["msg"], "type": fault["type"]} for fault in faults
        ]
        raise Refusal(422, detail) from None
