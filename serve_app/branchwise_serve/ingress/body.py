"""Reading a request off the wire, and validating it."""

import asyncio
import gzip
import io
import sys
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Annotated, Any

from pydantic import BaseModel, FailFast, TypeAdapter, ValidationError

from branchwise.contract.json import MAX_BODY_BYTES, load_json
from branchwise.contract.requests import (
    IMAGES_UNSUPPORTED,
    MAX_STATES,
    BatchRequest,
    Question,
    WireRequest,
    content_json,
)
from branchwise.contract.schema import Document, describe_fault
from branchwise.errors import InputError
from branchwise_serve.ingress.call import WHOLE_BODY, Call
from branchwise_serve.ingress.refusal import Refusal

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# No request within the token limits comes near either, and both are found before the slow work.
MAX_VALUES = 500_000
MAX_QUESTIONS = 20_000
MAX_FAULTS = 20
BYTES_IN_FLIGHT = 4 * MAX_BODY_BYTES
READING_SECONDS = 30
# Above this, work on a request goes to a thread, so that it holds up no other.
INLINE_BYTES = 16_384
_MANY_QUESTIONS = 1000
_UP_TO_A_FAULT: TypeAdapter[Any] = TypeAdapter(Annotated[dict[str, Question], FailFast()])
_DECOMPRESSORS: dict[str, Any] = {"gzip": gzip.open, "zstd": zstd.open}


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, "request_too_large", f"The body is over {MAX_BODY_BYTES // 2**20} MiB. Send less.")


def _too_many(what: str) -> Refusal:
    return Refusal(400, "max_tokens_exceeded", f"max_tokens_exceeded: the request has over {what}. Split it.")


def check_batch(num_states: int, questions: Mapping[str, Question]) -> None:
    """Refuses a batch whose response could be larger than any single request's."""
    if num_states * len(questions) > MAX_QUESTIONS:
        raise _too_many(f"{MAX_QUESTIONS:,} questions, counted once for each state")
    if (
        num_states * sum(len(name) + len(content_json(one)) for name, one in questions.items())
        > MAX_BODY_BYTES
    ):
        raise _too_many(f"{MAX_BODY_BYTES // 2**20} MiB of questions, counted once for each state")


def _invalid(faults: list[dict[str, Any]]) -> Refusal:
    return Refusal(422, "invalid_request", "", faults=faults)


def _decompressed(body: bytes, encoding: str, max_bytes: int) -> bytes:
    """Returns the body decompressed, up to one byte past `max_bytes`."""
    if encoding not in _DECOMPRESSORS:
        return body
    try:
        with _DECOMPRESSORS[encoding](io.BytesIO(body)) as stream:
            return stream.read(max_bytes + 1)
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        raise Refusal(400, "api_usage_error", f"The body is not valid {encoding}.") from None


def _has_too_many_marks(text: bytes) -> bool:
    commas = text.count(b",")
    # With few commas, so many brackets can only nest, which the parser soon refuses.
    return commas > MAX_VALUES or (commas > 1000 and text.count(b"[") + text.count(b"{") > MAX_VALUES)


def _has_too_many_values(body: bytes) -> bool:
    """Returns whether the body has too many JSON values, by the marks outside its strings."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_VALUES:  # a key and a string for each value
        return True
    return _has_too_many_marks(b"".join(unescaped.split(b'"')[::2]))


def _first_faulty(questions: dict[str, Any]) -> dict[str, Any] | None:
    """Returns only the first faulty question, since to describe thousands of faults takes seconds."""
    try:
        _UP_TO_A_FAULT.validate_python(questions)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        return {name: questions[name]} if name in questions else None
    return None


def parse(body: bytes, encoding: str = "identity", kind: type[BaseModel] = WireRequest) -> tuple[Any, int]:
    """Returns the validated document, and its size once decompressed."""
    body = _decompressed(body, encoding, MAX_BODY_BYTES)
    _check_size(len(body))
    if _has_too_many_marks(body) and _has_too_many_values(body):
        raise _too_many(f"{MAX_VALUES:,} JSON values")
    try:
        document = load_json(body)
        questions = document.get("questions") if isinstance(document, dict) else None
        if isinstance(questions, dict) and len(questions) > MAX_QUESTIONS:
            raise _too_many(f"{MAX_QUESTIONS:,} questions")
        if isinstance(questions, dict) and len(questions) > _MANY_QUESTIONS:
            document["questions"] = _first_faulty(questions) or questions
        states = document.get("states") if kind is BatchRequest and isinstance(document, dict) else None
        if isinstance(states, list) and len(states) > MAX_STATES:
            raise Refusal(413, "request_too_large", f"The batch has over {MAX_STATES:,} states. Split it.")
        return kind.model_validate(document), len(body)
    except InputError as error:
        raise _invalid([{"loc": ["body"], "msg": str(error)[:300], "type": "json_invalid"}]) from None
    except ValidationError as error:
        # Without pydantic's `input`, which would echo the caller's data.
        faults = error.errors(include_url=False, include_input=False)[:MAX_FAULTS]
        if faults[0]["type"] == IMAGES_UNSUPPORTED:
            raise Refusal(400, "api_usage_error", faults[0]["msg"]) from None
        details = [
            {"loc": ["body", *fault["loc"]], "msg": describe_fault(fault)[:300], "type": fault["type"]}
            for fault in faults
        ]
        raise _invalid(details) from None


@lru_cache(64)
def _read_encoding(type_header: bytes, encoding_header: bytes) -> str:
    content_type = type_header.decode("latin-1").partition(";")[0].strip().lower()
    encoding = encoding_header.decode("latin-1").strip().lower() or "identity"
    if content_type == "multipart/form-data":
        raise Refusal(400, "api_usage_error", "Images are unsupported. Send the request as JSON.")
    if content_type != "application/json":
        raise Refusal(415, "unsupported_media_type", "Send the header Content-Type: application/json.")
    if encoding not in ("identity", *_DECOMPRESSORS):
        raise Refusal(415, "unsupported_media_type", "Send the body plain, or compressed with zstd or gzip.")
    return encoding


class Reader:
    """Reads and parses bodies, within one budget of memory however many callers there are."""

    def __init__(self) -> None:
        self._bytes = 0
        self._one_large_at_a_time = ThreadPoolExecutor(1, thread_name_prefix="parse")

    async def read(self, call: Call, kind: type[Document]) -> tuple[Document, int]:
        """Returns the document and its size, which counts against the budget until `release`."""
        headers = call.headers
        encoding = _read_encoding(
            headers.get(b"content-type", b"application/json"), headers.get(b"content-encoding", b"")
        )
        body = call.http.scope.pop(WHOLE_BODY, None) or await self._receive(call)
        plain = _decompressed(body, encoding, INLINE_BYTES) if len(body) <= INLINE_BYTES else None
        if plain is not None and len(plain) <= INLINE_BYTES:
            request, size = parse(plain, kind=kind)
        else:
            loop = asyncio.get_running_loop()
            request, size = await loop.run_in_executor(self._one_large_at_a_time, parse, body, encoding, kind)
        self._hold(call, size)
        return request, size

    def release(self, call: Call) -> None:
        self._bytes -= call.held_bytes

    def _hold(self, call: Call, size: int) -> None:
        self._bytes += size - call.held_bytes
        call.held_bytes = size
        if self._bytes > BYTES_IN_FLIGHT and size > INLINE_BYTES:
            raise Refusal(529, "overloaded", "Too many large requests are in hand.", reason="memory_full")

    async def _receive(self, call: Call) -> bytes:
        _check_size(call.content_length)
        chunks = []
        try:
            async with asyncio.timeout(READING_SECONDS):
                async for chunk in call.http.stream():
                    chunks.append(chunk)
                    _check_size(call.held_bytes + len(chunk))
                    self._hold(call, call.held_bytes + len(chunk))
        except TimeoutError:
            raise Refusal(
                408, "request_timeout", f"The body took over {READING_SECONDS} s to arrive."
            ) from None
        return b"".join(chunks)
