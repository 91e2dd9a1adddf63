"""Which split a record goes to, and which copy goes where two splits share a state or a group."""

import json
import unicodedata

import numpy as np
import pyarrow
import pyarrow.compute

from branchwise.contract.hashing import stable_hash
from branchwise.contract.records import Record, hash_text
from branchwise.errors import InputError
from branchwise.formats.dataset import SPLITS, Split
from branchwise.rows.source import Source
from branchwise.rows.values import moment
from branchwise_pipelines.ingest.reviews import Part
from branchwise_pipelines.recipe.schema import Splits

KEYS = {"state": "overlap_hash", "group": "group_hash"}
COLUMNS = ["split", "is_table_row", *KEYS.values()]
# In words, of a number, a category or a date.
MAX_CELL_LENGTH = 4


def _is_a_cell(value: object) -> bool:
    return not isinstance(value, dict | list) and len(str(value).split()) <= MAX_CELL_LENGTH


def overlap_keys(record: Record) -> dict[str, int | bool | None]:
    """Returns the hashes by which splits are compared. Unicode's forms and the order of keys do not count."""
    state = record.state
    text = state if isinstance(state, str) else json.dumps(state, ensure_ascii=False, sort_keys=True)
    group = None if record.group is None else unicodedata.normalize("NFC", f"group {record.group}")
    return {
        "is_table_row": isinstance(state, dict) and all(map(_is_a_cell, state.values())),
        "overlap_hash": hash_text(unicodedata.normalize("NFKC", text)),
        "group_hash": stable_hash(group) if group else None,
    }


def split_shares(
    record: Record, given: Split, filled: set[Split], source: Source, splits: Splits
) -> dict[Split, float]:
    """Returns the chance of each split that a record may go to. What they leave is the chance of `train`.

    `given` is its file's split, and `filled` are the splits that have files of their own.
    """
    if record.task in (splits.held_out_tasks or ()):
        return {"test": 1}
    if given != "train":
        return {given: 1}
    if splits.from_time and (source.time or not source.questions):
        if record.time is None:
            raise InputError("it has no time, which splits.from_time needs. Fill it in, or remove the row.")
        time = moment(record.time, "time", source.day_first)
        for split, start in splits.from_time.items():
            if time >= start:
                return {split: 1}
        filled = filled | set(splits.from_time)
    return {split: getattr(splits, split) for split in reversed(SPLITS[1:]) if split not in filled}


def reviewed_shares(part: Part, record: Record, shares: dict[Split, float]) -> dict[Split, float]:
    """Returns a reviewed row's shares. One that was picked for being hard trains, and a random one tests."""
    total = sum(shares.values())
    if part == "random" and total:
        return {split: share / total for split, share in shares.items()}
    # Alone in `train`, a row would be dropped for its group's sake.
    return {} if part == "teach" and total < 1 and record.group is None else shares


def draw_split(record: Record, shares: dict[Split, float]) -> Split:
    """Returns a record's split, which depends on the record alone, so that adding rows moves none."""
    point = record.split_hash() % 2**32 / 2**32
    for split, share in shares.items():
        point -= share
        if point < 0:
            return split
    return "train"


def is_sampled(record: Record, share: float) -> bool:
    """Whether a sample keeps the record. It has its own hash, as the split's is uneven within a split."""
    return stable_hash(f"sample {record.split_hash()}") % 2**32 / 2**32 < share


def _coincide(rows: pyarrow.Table) -> bool:
    """Whether held-out states are in training about as often as training's recur, and so are no copies."""
    rows = rows.select(["overlap_hash", "split"]).drop_null()
    hashes, is_training = rows["overlap_hash"].to_numpy(), rows["split"].to_numpy() == SPLITS.index("train")
    trained, counts = np.unique(hashes[is_training], return_counts=True)
    repeated = np.isin(hashes[~is_training], trained)
    return bool(repeated.any() and repeated.mean() <= 2 * counts[counts > 1].sum() / counts.sum())


def find_shared(*blocks: pyarrow.Table) -> dict[str, pyarrow.Table]:
    """Finds the states and groups in several splits, and as `split_max` the latest, which keeps each.

    It sees all rows at once, so it takes only COLUMNS. Different cases may have the same few cells.
    """
    table = pyarrow.concat_tables(block for block in blocks if len(block))
    shared = {}
    for name, column in KEYS.items():
        are_cases = name == "state" and _coincide(table.filter(table["is_table_row"]))
        compared = table.filter(pyarrow.compute.invert(table["is_table_row"])) if are_cases else table
        known = compared.select([column, "split"]).drop_null()
        spans = known.group_by(column).aggregate([("split", "min"), ("split", "max")])
        shared[name] = spans.filter(pyarrow.compute.less(spans["split_min"], spans["split_max"]))
    return shared


def overlap_reasons(table: pyarrow.Table, shared: dict[str, pyarrow.Table]) -> dict[int, str]:
    """Returns the rows that have to go, each with the reason."""
    reasons = {}
    for name, column in reversed(KEYS.items()):
        positions = pyarrow.compute.index_in(table[column], shared[name][column].combine_chunks())
        keepers = shared[name]["split_max"].take(positions)
        loses = pyarrow.compute.less(table["split"], keepers).fill_null(False)
        for row in np.flatnonzero(loses.to_numpy()).tolist():
            loser = SPLITS[table["split"][row].as_py()]
            keeper = SPLITS[keepers[row].as_py()]
            reasons[row] = f"dropped from {loser}: its {name} is also in {keeper}."
    return reasons
