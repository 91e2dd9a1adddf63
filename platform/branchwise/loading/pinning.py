"""Pinning the model or the endpoint that a version escalates to."""

import logging
from typing import Any

from branchwise.artifacts.ref import BaseRef, ChatRef, ImportedRef
from branchwise.errors import InputError
from branchwise.formats.manifest import Escalation
from branchwise.loading.endpoints import allow_endpoint
from branchwise.loading.resolve import fetch_model
from branchwise.model.spec import Precision
from branchwise.remote.address import SDK_DEFAULT_MODEL, Endpoint, find_root, is_url

logger = logging.getLogger(__name__)


def pin_target(name: str, precision: Precision = "auto") -> Escalation:
    """Returns an escalation with no threshold, and no target for one."""
    if is_url(name):
        return pin_endpoint(name, precision)[0]
    larger = fetch_model(name)
    if larger.manifest.escalation:
        raise InputError(
            f"{larger.uri} escalates to {larger.manifest.escalation.to}, and a question is escalated only "
            "once. Name that one."
        )
    if not larger.manifest.calibration:
        logger.warning(
            "Warning: %s is not calibrated, so the probabilities of escalated answers may mislead.",
            larger.uri,
        )
    return Escalation(
        to=larger.uri,
        # Each machine makes their manifest anew, so its date tells nothing.
        created=None if isinstance(larger.ref, BaseRef | ImportedRef) else larger.manifest.created,
        fingerprint=larger.fingerprint,
        precision=None if precision == "auto" else precision,
        reads_words=isinstance(larger.ref, ChatRef),
    )


def pin_endpoint(url: str, precision: Precision) -> tuple[Escalation, list[dict[str, Any]]]:
    """Returns the escalation, and the cards of the endpoint's models."""
    from branchwise.remote.asking import check_endpoint, list_models

    if precision != "auto":
        raise InputError("An endpoint chooses its own precision, so give it none.")
    try:
        endpoint = Endpoint(find_root(url))
    except ValueError as error:
        raise InputError(f"That URL is refused: {error}.") from None
    check_endpoint(endpoint)
    cards = list_models(endpoint)
    names = [card["name"] for card in cards]
    allow_endpoint(endpoint.url)
    model = names[0] if names and SDK_DEFAULT_MODEL not in names else SDK_DEFAULT_MODEL
    return Escalation(to=endpoint.url, model=model, created=None, fingerprint=""), cards
