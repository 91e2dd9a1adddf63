"""The certificate with which the endpoint serves TLS. Only the two files' paths ever leave the process."""

import logging
import ssl
from pathlib import Path
from typing import NoReturn

from branchwise.errors import InputError

logger = logging.getLogger(__name__)


def _load(certificate: Path, key: Path) -> ssl.SSLContext:
    def refuse_password() -> NoReturn:  # or OpenSSL would ask the terminal for it
        raise InputError(f"--tls-key {key} is encrypted. Give a key with no password.")

    for flag, path in (("--tls-cert", certificate), ("--tls-key", key)):
        try:
            path.open("rb").close()
        except OSError as error:
            raise InputError(f"Cannot read {flag} {path}: {error.strerror}.") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(certificate)
    except OSError:
        raise InputError(f"--tls-cert {certificate} holds no certificate in PEM format.") from None
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except OSError as error:
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise InputError(f"--tls-key {key} is not the key of the certificate {certificate}.") from None
        if reason:
            raise InputError(f"OpenSSL refuses --tls-cert {certificate}: {reason}.") from None
        raise InputError(f"--tls-key {key} holds no private key in PEM format.") from None
    return context


class Certificate:
    """Follows its files, so that a renewal needs no restart. It raises an InputError for a bad first pair."""

    def __init__(self, certificate: Path, key: Path) -> None:
        self._paths = certificate, key
        self._version = self._read_version()
        self.context = self._newest = _load(certificate, key)
        # Every handshake calls this, whether or not the caller names a host.
        self.context.sni_callback = lambda connection, *_: setattr(connection, "context", self._newest)

    def _read_version(self) -> list[tuple[int, int]] | None:
        try:
            return [(stat.st_ino, stat.st_ctime_ns) for stat in map(Path.stat, self._paths)]
        except OSError:
            return None

    def refresh(self) -> None:
        """Keeps the last good pair while the files are half replaced."""
        if (version := self._read_version()) != self._version:
            self._version = version
            try:
                self._newest = _load(*self._paths)
            except InputError as error:
                logger.warning("Warning: %s The endpoint keeps the certificate that it had.", error)
