"""An error reply, in the two bodies that the official SDKs understand."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from starlette.responses import JSONResponse

from branchwise_serve.messages import Refused


@dataclass(eq=False)
class Refusal(Exception):
    """An error reply. `reason` is for the metrics and `cause` for the log, and the caller sees neither."""

    status: int
    error_type: str
    message: str
    _: KW_ONLY
    reason: str = ""
    retry_seconds: float = 1.0
    faults: list[dict[str, Any]] | None = None
    cause: str | None = None

    def __post_init__(self) -> None:
        self.reason = self.reason or self.error_type

    def headers(self) -> dict[str, str]:
        headers = {"www-authenticate": "Bearer"} if self.status == 401 else {}
        if self.status in (429, 503, 529):
            headers["retry-after"] = str(math.ceil(self.retry_seconds))
            headers["retry-after-ms"] = str(math.ceil(1000 * self.retry_seconds))
        return headers

    def response(self) -> JSONResponse:
        detail = self.faults or {"error_type": self.error_type, "message": self.message}
        return JSONResponse({"detail": detail}, self.status, self.headers())


def make_refusal(refused: Refused) -> Refusal:
    if refused.reason in ("max_tokens_exceeded", "invalid_request"):
        return Refusal(400, refused.reason, refused.message)
    return Refusal(529, "overloaded", refused.message, reason=refused.reason)
