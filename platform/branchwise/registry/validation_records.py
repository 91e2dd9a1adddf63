"""The validation records that a version keeps for the gate, as JSON Lines."""

from typing import TYPE_CHECKING

from branchwise.contract.records import Record
from branchwise.evaluation.prediction import Placed

if TYPE_CHECKING:
    from branchwise.registry.versions import Registry

STORED_RECORDS = 5000


def as_lines(records: Placed) -> str:
    """Of too many, whole groups are chosen by their hashes."""
    chosen = sorted((record for _, record in records), key=Record.split_hash)[:STORED_RECORDS]
    return "".join(f"{record.as_json()}\n" for record in chosen)


def from_lines(text: str, owner: str) -> Placed:
    lines = enumerate(filter(None, text.split("\n")), start=1)
    return [(f"{owner}, validation record {n}", Record.model_validate_json(line)) for n, line in lines]


def of_version(registry: "Registry", uri: str) -> Placed:
    return from_lines(registry.validation_lines(registry.resolve(uri)), uri)
