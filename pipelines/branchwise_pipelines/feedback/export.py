"""Writing a log's cases as labelled records, split by time, beside a recipe that learns from them."""

import json
import logging
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from branchwise.artifacts.ref import VersionRef, parse_ref
from branchwise.errors import InputError
from branchwise.formats.dataset import SPLITS, Split
from branchwise.formats.decision_log import DecisionLog
from branchwise.lifecycle.policy import load_policy
from branchwise.storage import checksums
from branchwise.storage.location import Location
from branchwise_pipelines.feedback import LoggedRecords
from branchwise_pipelines.feedback.join import Window, join
from branchwise_pipelines.feedback.matching import Case, OutcomeCounts, with_outcomes

RECIPE = "recipe.yaml"
UNMATCHED = "unmatched.jsonl"
_OURS = {RECIPE, UNMATCHED, checksums.FILE, *(f"{split}.jsonl" for split in SPLITS)}

logger = logging.getLogger(__name__)


class ExportedRecord(NamedTuple):
    seconds: float
    model: str
    labels: int
    record: str


def as_records(cases: Sequence[Case]) -> list[ExportedRecord]:
    return [
        ExportedRecord(
            case.decision.time.timestamp(),
            case.decision.model,
            sum(known.label is not None for known in case.known.values()),
            case.record().as_json(),
        )
        for case in with_outcomes(cases)
    ]


def check_out(out: Location) -> None:
    if (names := out.names()) and not (UNMATCHED in names and names <= _OURS):
        raise InputError(f"{out} holds something other than a log's records. Choose a new or empty folder.")


def _name_of(model: str) -> str | None:
    ref = parse_ref(model)
    return ref.name if isinstance(ref, VersionRef) else None


def _recipe(out: Location, name: str | None) -> bytes:
    """One that is there may have been edited, and stays."""
    if (out / RECIPE).is_file():
        return (out / RECIPE).read_bytes()
    if name is None:
        logger.warning("Warning: no registered model answered, so fill in NAME in %s.", out / RECIPE)
    return Path(__file__).with_name(RECIPE).read_text().replace("NAME", name or "NAME").encode()


def _warn_if_few(split: Split, labels: int) -> None:
    if not labels:
        logger.warning("Warning: the %s split has no full label, and `run` needs some.", split)
    elif labels < (floor := load_policy().at_least.by_split().get(split, 0)):
        logger.warning(
            "Warning: the gate needs %d full labels in the %s split, which has %d. Raise --%s.",
            *(floor, split, labels, split),
        )


def export(
    records: Iterable[ExportedRecord],
    tally: OutcomeCounts,
    out: Location,
    shares: Mapping[Split, float],
    name: str | None,
) -> dict[str, Any]:
    """`shares` are of the held-out splits, which take the latest records. They wait on disk to be counted."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n") as spool:
        times = []
        labels = []
        names = set()
        for own in records:
            names.add(_name_of(own.model))
            if name in (None, _name_of(own.model)):
                print(own.record, file=spool)
                times.append(own.seconds)
                labels.append(own.labels)
        if name is None and len(names) > 1:
            listed = ", ".join(sorted(filter(None, names)))
            raise InputError(f"Several models answered. Say whose records to take with --name: {listed}.")
        if not times:
            whose = f" by {name}" if name else ""
            raise InputError(f"No decision{whose} has an outcome. `branchwise feedback report` says why.")
        starts = np.round(len(times) * (1 - np.cumsum([shares[split] for split in SPLITS[:0:-1]])))[::-1]
        positions = np.searchsorted(starts, np.argsort(np.argsort(times, kind="stable")), side="right")
        recipe = _recipe(out, name or names.pop())
        spool.seek(0)
        with out.written() as folder, ExitStack() as stack:
            files = [stack.enter_context((folder / f"{s}.jsonl").open("w", encoding="utf-8")) for s in SPLITS]
            for position, line in zip(positions, spool, strict=True):
                files[position].write(line)
            (folder / UNMATCHED).write_text("".join(f"{json.dumps(own)}\n" for own in tally.unmatched))
            (folder / RECIPE).write_bytes(recipe)
    splits = {}
    for position, split in enumerate(SPLITS):
        own_times, own_labels = (np.array(values)[positions == position] for values in (times, labels))
        start = (
            datetime.fromtimestamp(own_times.min(), UTC).isoformat(timespec="seconds")
            if len(own_times)
            else None
        )
        splits[split] = {"records": len(own_times), "labelled": int((own_labels > 0).sum()), "from": start}
        if position:
            _warn_if_few(split, int(own_labels.sum()))
    return {"out": str(out), "recipe": str(out / RECIPE), "splits": splits}


def export_log(
    log: DecisionLog, window: Window, out: Location, shares: Mapping[Split, float], name: str | None
) -> LoggedRecords:
    """Needs a connection to Ray."""
    counts = OutcomeCounts()
    written = export(join(log, window, as_records, counts), counts, out, shares, name)
    return LoggedRecords(**written, **counts.summary())
