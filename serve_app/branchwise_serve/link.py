"""A connection between an ingress and a replica. A call through Serve's handles costs more than a small pass.

Messages are pickled, so a replica reads none until the caller has shown the secret that it put in Ray's
store. Whoever can read that store can already run code on the cluster. Whenever Ray uses TLS, so does a link,
with the same certificates and the same checks at both ends.
"""

import asyncio
import hmac
import ipaddress
import os
import pickle
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Self

GREETING_SECONDS = 5
# A node that has lost power closes nothing, so the kernel probes a silent connection, and gives up.
PROBE_SECONDS = 2
LOST_SECONDS = 10
PING_SECONDS = 1
_SIZE_BYTES = 8
_WELCOME = b"\x01"


def make_tls_context(is_server: bool) -> ssl.SSLContext | None:
    """Returns None unless Ray's own traffic is encrypted. It reads the variables just as Ray does."""
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the authority need not be a root
    context.load_verify_locations(os.environ["RAY_TLS_CA_CERT"])
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    return context


def _parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None


async def _connect(host: str, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    context = make_tls_context(is_server=False)
    address = _parse_address(host)
    if context is None or address is None:
        return await asyncio.open_connection(host, port, ssl=context)
    # Ray also accepts an address that a certificate lists as a DNS name, which Python's own check refuses.
    context.check_hostname = False
    reader, writer = await asyncio.open_connection(host, port, ssl=context)
    names = writer.get_extra_info("peercert").get("subjectAltName", ())
    if not any(kind in ("IP Address", "DNS") and _parse_address(name) == address for kind, name in names):
        writer.transport.abort()
        raise ConnectionError(f"The certificate is not for {host}.")
    return reader, writer


class Link:
    """Sends and receives messages. All that are sent in one turn of the event loop go as one write."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._outgoing: list[Any] = []
        self.frames = 0
        """How many writes have arrived, pings too."""
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, PROBE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, PROBE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * LOST_SECONDS)

    @classmethod
    async def dial(cls, host: str, port: int, secret: bytes) -> Self | None:
        """Returns None unless the replica with that secret is there. Another process may have its port."""
        with suppress(OSError, EOFError):
            async with asyncio.timeout(GREETING_SECONDS):
                reader, writer = await _connect(host, port)
                writer.write(secret)
                if await reader.readexactly(len(_WELCOME)) == _WELCOME:
                    return cls(reader, writer)
        return None

    @classmethod
    async def accept(
        cls, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secret: bytes
    ) -> Self | None:
        """Returns None, and hangs up, unless the caller knows the secret."""
        with suppress(OSError, EOFError):
            async with asyncio.timeout(GREETING_SECONDS):
                if hmac.compare_digest(await reader.readexactly(len(secret)), secret):
                    writer.write(_WELCOME)
                    return cls(reader, writer)
        writer.close()
        return None

    def send(self, message: Any) -> None:
        if not self._outgoing:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outgoing.append(message)

    def _flush(self) -> None:
        messages = self._outgoing
        self._outgoing = []
        if messages and not self._writer.is_closing():
            data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self._writer.writelines([len(data).to_bytes(_SIZE_BYTES), data])

    async def messages(self) -> AsyncIterator[Any]:
        """Yields what arrives, until the connection ends."""
        with suppress(OSError, EOFError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(_SIZE_BYTES))
                self.frames += 1
                for message in pickle.loads(await self._reader.readexactly(size)) if size else ():
                    yield message

    def ping(self) -> None:
        """Sends no message, but shows that this process's loop still turns."""
        if not self._writer.is_closing():
            self._writer.write(bytes(_SIZE_BYTES))

    def abort(self) -> None:
        self._writer.transport.abort()

    def close(self) -> None:
        self._flush()
        self._writer.close()
