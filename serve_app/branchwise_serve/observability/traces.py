"""An ingress's part in OpenTelemetry traces. The library is imported only once a collector is named."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from branchwise import __version__
from branchwise.errors import error_prefix
from branchwise.remote.address import is_url
from branchwise.storage.location import refuse_secret
from branchwise_serve.settings import APP_NAME

if TYPE_CHECKING:
    from opentelemetry.trace import Span

PROTOCOL = "http/protobuf"
MAX_TEXT_LENGTH = 256
FLUSH_SECONDS = 3
# Of a request's line in the log. Its `cause` is not among them, since an exception may quote a state.
_FIELDS = ("request_id", "model", "replica", "states", "questions", "input_tokens", "warnings", "reason")

logger = logging.getLogger(__name__)


def _read_otlp_setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def _is_secret(name: str) -> bool:
    return name.endswith("_HEADERS")


def list_trace_variables() -> dict[str, str]:
    """Returns the OTEL_ variables that Ray may store. The headers are left out, since they hold keys."""
    variables = {}
    for name, value in os.environ.items():
        if name.startswith("OTEL_") and not _is_secret(name):
            with error_prefix(name):
                variables[name] = refuse_secret(value)
    return variables


def warn_of_unsent_headers() -> None:
    for name in os.environ:
        if name.startswith("OTEL_") and _is_secret(name):
            logger.warning(
                "Warning: %s may hold a key, so it is not sent. Set it on the cluster's nodes.", name
            )


def start_traces() -> "Traces | None":
    """Returns None unless the variables name a collector. A fault in them costs the traces, and no answer."""
    collector = _read_otlp_setting("ENDPOINT")
    exporters = (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower().replace(",", " ").split()
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if not collector or is_disabled or "otlp" not in exporters:
        return None
    try:
        if not is_url(collector):
            raise ValueError("the collector's address must start with http:// or https://")
        if (_read_otlp_setting("PROTOCOL") or PROTOCOL) != PROTOCOL:
            raise ValueError(f"the only OTLP protocol that the endpoint speaks is {PROTOCOL}")
        return Traces()
    except Exception as error:  # the library raises several kinds for a bad value
        logger.warning("Warning: no traces are sent. Check the OTEL_ variables: %s.", str(error).rstrip("."))
        return None


class Traces:
    """Makes spans. A thread sends them in batches, and drops them while the collector is down."""

    def __init__(self) -> None:
        from opentelemetry import context, propagate, trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        self._context, self._propagate, self._trace = context, propagate, trace
        defaults = Resource.create({"service.name": APP_NAME, "service.version": __version__})
        # Not the global provider, through which Ray's and MLflow's own spans would leave too.
        self._provider = TracerProvider(
            resource=defaults.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer(APP_NAME, __version__)

    def start_request(self, scope: Mapping[str, Any], route: str, arrived: float) -> tuple["Span", Any]:
        """Starts a server span in the caller's trace. Pass the result to `end_request`, in the same task."""
        headers: dict[str, list[str]] = {}
        for name, value in scope["headers"]:
            headers.setdefault(name.decode("latin-1"), []).append(value.decode("latin-1"))
        attributes = {
            "http.request.method": scope["method"],
            "http.route": route,
            "url.path": scope["path"][:MAX_TEXT_LENGTH],
            "url.scheme": scope["scheme"],
            "network.protocol.version": scope["http_version"],
        }
        if server := scope.get("server"):
            attributes["server.address"], attributes["server.port"] = server
        if client := scope.get("client"):
            attributes["client.address"] = client[0]
        if agents := headers.get("user-agent"):
            attributes["user_agent.original"] = agents[0][:MAX_TEXT_LENGTH]
        parent = self._propagate.extract(headers)
        span = self._tracer.start_span(
            f"{scope['method']} {route}",
            parent,
            self._trace.SpanKind.SERVER,
            attributes,
            start_time=time.time_ns() - int(1e9 * (time.monotonic() - arrived)),
        )
        return span, self._context.attach(self._trace.set_span_in_context(span, parent))

    def end_request(self, started: tuple["Span", Any], logged: Mapping[str, Any]) -> None:
        span, token = started
        self._context.detach(token)
        if span.is_recording():
            for name, value in logged.items():
                if name.endswith("_ms") or (name in _FIELDS and value):
                    span.set_attribute(f"{APP_NAME}.{name}", value)
            span.set_attribute("http.response.status_code", logged["status"])
            if logged["status"] >= 500:
                self.mark_failed(span, str(logged["status"]))
        span.end()

    @contextmanager
    def calling(self, url: str, headers: dict[str, str]) -> Iterator["Span"]:
        """Yields a client span around a call to another endpoint, and puts its context in the headers."""
        address = urlsplit(url)
        attributes: dict[str, Any] = {
            "http.request.method": "POST",
            "url.full": url,
            "server.address": address.hostname,
            "server.port": address.port or (443 if address.scheme == "https" else 80),
        }
        with self._tracer.start_as_current_span(
            "POST",
            kind=self._trace.SpanKind.CLIENT,
            attributes=attributes,
            record_exception=False,  # its message may quote a state
            set_status_on_exception=False,
        ) as span:
            self._propagate.inject(headers)
            yield span

    def mark_failed(self, span: "Span", error_type: str) -> None:
        span.set_attribute("error.type", error_type)
        span.set_status(self._trace.StatusCode.ERROR)

    async def close(self) -> None:
        """Sends the last spans, unless the collector is down."""
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(self._provider.shutdown), FLUSH_SECONDS)
