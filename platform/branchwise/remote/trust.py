"""Saying why an endpoint's certificate was not accepted."""

import ssl

_NAME_MISMATCHES = (62, 64)  # OpenSSL's codes, for a host's name and for an address
_EXPIRED = 10


def explain_distrust(error: BaseException) -> str | None:
    """Returns None for any other failure. urllib and aiohttp each wrap the cause in an error of their own."""
    cause = getattr(error, "certificate_error", None) or getattr(error, "reason", None)
    if not isinstance(cause, ssl.SSLCertVerificationError):
        return None
    if cause.verify_code in _NAME_MISMATCHES:
        mend = "Call it by a name that its certificate has"
    elif cause.verify_code == _EXPIRED:
        mend = "It must be renewed"
    else:
        mend = "To trust a private authority, set SSL_CERT_FILE to that authority's certificate"
    return f"Its TLS certificate cannot be verified: {cause.verify_message.rstrip('.')}. {mend}"
