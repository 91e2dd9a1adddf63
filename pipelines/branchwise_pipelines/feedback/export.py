"""Writing a log's cases as labelled records, split by time, beside a recipe that learns from them."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np

from branchwise.artifacts.erasures import follow_log
from branchwise.artifacts.ref import VersionRef, parse_ref
from branchwise.contract.schema import validated
from branchwise.errors import InputError, error_prefix
from branchwise.formats.dataset import SPLITS, Split
from branchwise.formats.erasures import ORIGIN, LogOrigin
from branchwise.formats.yaml import parse_yaml
from branchwise.lifecycle.policy import load_policy
from branchwise.storage import checksums
from branchwise.storage.location import Location
from branchwise.storage.private import make_private, make_tree_private
from branchwise_pipelines.decision_log.join import LogReader
from branchwise_pipelines.decision_log.outcomes import OutcomeCounts
from branchwise_pipelines.feedback import LoggedRecords
from branchwise_pipelines.recipe.schema import Recipe

RECIPE = "recipe.yaml"
UNMATCHED = "unmatched.jsonl"
_OURS = {RECIPE, UNMATCHED, ORIGIN, checksums.FILE, *(f"{split}.jsonl" for split in SPLITS)}
_spool = partial(tempfile.TemporaryFile, "w+", encoding="utf-8", newline="\n")

logger = logging.getLogger(__name__)


def check_output_folder(out: Location) -> None:
    names = out.names()
    if names and not (UNMATCHED in names and names <= _OURS):
        raise InputError(f"{out} holds something other than a log's records. Choose a new or empty folder.")


def _parse_name(model: str) -> str | None:
    ref = parse_ref(model)
    return ref.name if isinstance(ref, VersionRef) else None


def _read_recipe(out: Location, name: str | None) -> bytes:
    """Returns the recipe's text. One that is there may have been edited, and stays."""
    if (out / RECIPE).is_file():
        return (out / RECIPE).read_bytes()
    if name is None:
        logger.warning("Warning: no registered model answered, so fill in NAME in %s.", out / RECIPE)
    return Path(__file__).with_name(RECIPE).read_text().replace("NAME", name or "NAME").encode()


def _list_declared(out: Location, question_id: str) -> list[str]:
    """Returns the names in the `label_map` of a recipe that is there already."""
    if not (out / RECIPE).is_file():
        return []
    with error_prefix(str(out / RECIPE)):
        recipe = validated(Recipe, parse_yaml((out / RECIPE).read_bytes().decode(errors="replace"), RECIPE))
    renamed = recipe.label_map.get(question_id, {})
    return [*renamed, *renamed.values()]


def _warn_if_few(split: Split, labels: int) -> None:
    if not labels:
        logger.warning("Warning: the %s split has no full label, and `run` needs some.", split)
    elif labels < (floor := load_policy().at_least.by_split().get(split, 0)):
        message = "Warning: the gate needs %d full labels in the %s split, which has %d. Raise --%s."
        logger.warning(message, floor, split, labels, split)


def _assign_splits(
    times: Sequence[float], states: Sequence[int], shares: Mapping[Split, float]
) -> np.ndarray:
    """Returns each record's position in SPLITS. A state keeps its first, or ingest would drop it."""
    ranks: dict[int, int] = {}
    for index in np.argsort(times, kind="stable"):
        ranks.setdefault(states[index], len(ranks))
    shares_from_last = np.cumsum([shares[split] for split in SPLITS[:0:-1]])
    starts = np.round(len(ranks) * (1 - shares_from_last))[::-1]
    return np.searchsorted(starts, [ranks[state] for state in states], side="right")


def export(
    reader: LogReader, out: Location, shares: Mapping[Split, float], name: str | None
) -> LoggedRecords:
    """Writes the records, their recipe and the unmatched outcomes.

    `shares` are of the held-out splits, which take the latest records. Records wait on disk to be counted.
    """
    follow_log(reader.log)
    with _spool() as spool, _spool() as unmatched:
        counts = OutcomeCounts(unmatched_file=unmatched)
        times = []
        labels = []
        states = []
        names = set()
        of_other_models = 0
        for case in reader.join(
            counts, reader.find_new_options(partial(_list_declared, out)), needs_outcome=True
        ):
            names.add(answered_by := _parse_name(case.decision.model))
            if name in (None, answered_by):
                record = case.record()
                print(record.as_json(), file=spool)
                times.append(case.decision.time.timestamp())
                labels.append(sum(known.label is not None for known in case.known.values()))
                states.append(record.state_hash())
            else:
                of_other_models += 1
        counts.warn_of_unmatched()
        if of_other_models:
            logger.warning(
                "Warning: requests with outcomes are left out because another model than %s answered them: "
                "%s. Take them with another --name.",
                *(name, f"{of_other_models:,}"),
            )
        if name is None and len(names) > 1:
            listed = ", ".join(sorted(filter(None, names)))
            raise InputError(f"Several models answered. Say whose records to take with --name: {listed}.")
        if not times:
            whose = f" by {name}" if name else ""
            raise InputError(f"No decision{whose} has an outcome. `branchwise feedback report` says why.")
        positions = _assign_splits(times, states, shares)
        recipe = _read_recipe(out, name or names.pop())
        spool.seek(0)
        unmatched.seek(0)
        with out.written() as folder, ExitStack() as stack:
            make_private(folder)  # it holds what the log does
            paths = [folder / f"{split}.jsonl" for split in SPLITS]
            files = [stack.enter_context(path.open("w", encoding="utf-8")) for path in paths]
            for position, line in zip(positions, spool, strict=True):
                files[position].write(line)
            with (folder / UNMATCHED).open("w", encoding="utf-8") as file:
                file.writelines(unmatched)
            (folder / RECIPE).write_bytes(recipe)
            (folder / ORIGIN).write_text(LogOrigin(log=str(reader.log.root)).model_dump_json())
            make_tree_private(folder)
    splits = {}
    for position, split in enumerate(SPLITS):
        split_times = np.array(times)[positions == position]
        split_labels = np.array(labels)[positions == position]
        start = None
        if len(split_times):
            start = datetime.fromtimestamp(split_times.min(), UTC).isoformat(timespec="seconds")
        splits[split] = {
            "records": len(split_times),
            "labelled": int((split_labels > 0).sum()),
            "from": start,
        }
        if position:
            _warn_if_few(split, int(split_labels.sum()))
    return LoggedRecords(out=str(out), recipe=str(out / RECIPE), splits=splits, **counts.summary())
