"""The endpoint's port. Each ingress opens it itself, and the kernel shares new connections among them.

Only this module touches uvicorn, whose internals it uses. Check it before moving to a new uvicorn release.
"""

import asyncio
import resource
import socket
import struct
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import httptools
import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from branchwise_serve.ingress.body import INLINE_BYTES, READING_SECONDS
from branchwise_serve.ingress.call import ARRIVED, WHOLE_BODY
from branchwise_serve.ingress.certificate import Certificate
from branchwise_serve.settings import APP_NAME

_CONNECTION = "branchwise.connection"
# A connection stays with its ingress. Once it is this old a reply closes it, so a new ingress gets its share.
CONNECTION_SECONDS = 30
# Longer than the 30 s for which the official SDK reuses an idle connection.
KEEP_ALIVE_SECONDS = 75
# Before it stops, its replies close their connections for this long, so that no caller is cut off mid-send.
LAME_DUCK_SECONDS = 1
MAX_HEADER_BYTES = 2**20
BACKLOG = 4096
# uvloop accepts one connection a turn from each descriptor, so with one a burst would wait for many turns.
ACCEPTS_A_TURN = 32
# `tcpi_last_data_recv` in Linux's `tcp_info`, in milliseconds. It moves in steps of up to 10.
_SINCE_LAST_DATA = struct.Struct("52xI")
_CLOCK_STEP_MS = 10
RESET_CHECK_SECONDS = 0.05


class _StartedEarly:
    """A transport on which the first byte of the reply has been sent. It is the same for every status."""

    def __init__(self, transport: asyncio.Transport) -> None:
        transport.write(b"H")
        self._transport = transport
        self._sent = 1

    def write(self, data: bytes) -> None:
        self._transport.write(data[self._sent :])
        self._sent = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class _Connection(HttpToolsProtocol):
    """uvicorn's protocol, which also times a request's arrival, and closes a connection of no more use."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.answering: asyncio.Task[Any] | None = None
        self._useless_at = time.monotonic() + READING_SECONDS
        self._header_bytes: int | None = None
        self._keeps_alive = True
        self._declined_upgrade: bytes | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._socket = transport.get_extra_info("socket")

    def close_if_useless(self) -> None:
        if self.answering is None and time.monotonic() > self._useless_at:
            self.transport.abort()
        elif self.scheme == "https" and self.transport.is_closing():
            # Or a stop would wait 30 s for TLS's `close_notify`, which an idle client never sends.
            with suppress(OSError), self._socket.dup() as duplicate:
                duplicate.shutdown(socket.SHUT_RD)

    def data_received(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
            return
        except httptools.HttpParserUpgrade as upgrade:
            if headers := self._declined_upgrade:
                # The parser would skip the body, so it gets the headers again without the offer.
                self._declined_upgrade = None
                self.parser = httptools.HttpRequestParser(self)
                self.data_received(headers + data[upgrade.args[0] :])
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response("The headers are too long.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._useless_at = time.monotonic() + READING_SECONDS
        self._header_bytes = 0

    def _note_arrival(self) -> None:
        now = time.monotonic()
        # While the ingress is behind, a request waits in the kernel before anything here sees it.
        (waited_ms,) = _SINCE_LAST_DATA.unpack(
            self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _SINCE_LAST_DATA.size)
        )
        scope: Any = self.scope
        scope[ARRIVED] = now - waited_ms / 1000 if waited_ms > _CLOCK_STEP_MS else now
        scope[_CONNECTION] = self

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        # Java's client, for one, offers HTTP/2 in this way.
        if self.parser.should_upgrade() and self.parser.get_method() == b"POST":
            fields = b"".join(b"%s: %s\r\n" % field for field in self.headers if field[0] != b"upgrade")
            self._declined_upgrade = b"POST %s HTTP/1.1\r\n%s\r\n" % (self.url, fields)
            return
        self._note_arrival()
        super().on_headers_complete()
        # To close on a body that is still arriving resets the connection, and the caller never sees why.
        self._keeps_alive = self.cycle.keep_alive
        self.cycle.keep_alive = True

    def on_message_complete(self) -> None:
        if self._declined_upgrade is not None:
            return
        super().on_message_complete()
        if not self.cycle.response_started:
            self.cycle.keep_alive &= self._keeps_alive
        elif not self.parser.should_keep_alive():
            self.shutdown()

    def on_response_complete(self) -> None:
        """As uvicorn's, but sets no timer, since `close_if_useless` ends an idle connection."""
        self._useless_at = time.monotonic() + KEEP_ALIVE_SECONDS
        if not self.transport.is_closing():
            self.flow.resume_reading()
            if self.pipeline:
                self._start_asgi_task(*self.pipeline.pop())

    def eof_received(self) -> bool:  # type: ignore[override]
        """Returns whether to stay open. A caller who has sent a whole request may still await its reply."""
        cycle: Any = self.cycle
        if cycle is None or cycle.more_body or cycle.response_complete:
            return False
        if self.scheme == "https":  # asyncio's TLS cannot stay half open
            return False
        cycle.keep_alive = False
        # One who has gone looks the same, until something is sent: its machine then resets the connection.
        if not (cycle.response_started or self.pipeline or isinstance(cycle.transport, _StartedEarly)):
            cycle.transport = _StartedEarly(self.transport)
            self._abort_if_reset()
        return True

    def _abort_if_reset(self) -> None:
        if self.transport.is_closing():
            return
        if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.transport.abort()
        else:
            self.loop.call_later(RESET_CHECK_SECONDS, self._abort_if_reset)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.answering:
            self.answering.cancel()


async def _send(cycle: Any, response: Response) -> None:
    """Sends a whole reply in one write, where uvicorn takes two, and wakes the caller twice."""
    if cycle.flow.write_paused and not cycle.disconnected:
        await cycle.flow.drain()
    if cycle.disconnected:
        return
    parts = [STATUS_LINE[response.status_code]]
    parts += [b"%s: %s\r\n" % header for header in cycle.default_headers + response.raw_headers]
    parts.append(b"\r\n" if cycle.keep_alive else b"connection: close\r\n\r\n")
    if cycle.scope["method"] != "HEAD":
        parts.append(response.body)  # type: ignore[arg-type]
    cycle.response_started = cycle.response_complete = True
    cycle.transport.write(b"".join(parts))
    if not cycle.keep_alive:
        cycle.transport.close()
    cycle.on_response()


class Listener:
    """Serves HTTP on the ingress's own event loop, with no proxy between."""

    def __init__(
        self,
        respond: Callable[[Request], Awaitable[Response]],
        host: str,
        port: int,
        is_ready: Callable[[], bool],
        certificate: Certificate | None = None,
    ) -> None:
        self._respond = respond
        self._is_ready = is_ready
        self._certificate = certificate
        _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listening = socket.create_server(
            (host, port), family=family, backlog=BACKLOG, reuse_port=True, dualstack_ipv6=host == "::"
        )
        config = uvicorn.Config(
            self._application,
            interface="asgi3",
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            backlog=BACKLOG,
            limit_connection_max_age=CONNECTION_SECONDS,
            ssl_context_factory=(lambda *_: certificate.context) if certificate else None,
        )
        self._server = uvicorn.Server(config)
        self.task = asyncio.create_task(self._serve(listening))

    async def _serve(self, listening: socket.socket) -> None:
        copies = [listening.dup() for _ in range(ACCEPTS_A_TURN - 1)]
        serving = asyncio.create_task(self._server.serve([listening, *copies]))
        while not serving.done():
            await asyncio.wait([serving], timeout=1)
            connections: Any = self._server.server_state.connections
            for connection in list(connections):
                connection.close_if_useless()
            if self._certificate:
                self._certificate.refresh()
        serving.result()

    async def _application(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: _Connection = scope.pop(_CONNECTION)
        cycle: Any = send.__self__  # type: ignore[attr-defined]
        if not cycle.more_body and len(cycle.body) <= INLINE_BYTES:
            scope[WHOLE_BODY] = bytes(cycle.body)
        request = Request(scope, receive)
        connection.answering = asyncio.current_task()
        with suppress(asyncio.CancelledError):  # the caller has hung up
            try:
                response = self._answer_probe(scope["path"]) or await self._respond(request)
            finally:
                connection.answering = None
            await _send(cycle, response)

    def _answer_probe(self, path: str) -> Response | None:
        """Answers the two routes of Serve's proxy, which load balancers and KubeRay probe."""
        if path not in ("/-/healthz", "/-/routes"):
            return None
        if not self._is_ready():
            return PlainTextResponse("This node is being drained.", 503)
        return PlainTextResponse("success") if path == "/-/healthz" else JSONResponse({"/": APP_NAME})

    async def close(self, seconds: int = LAME_DUCK_SECONDS) -> None:
        """Serves on for that long. Then it closes the port, and answers the requests in hand."""
        self._server.config.timeout_lame_duck = seconds
        self._server.should_exit = True
        await self.task
