"""The starter recipe's text: YAML that runs as it is, with a comment on each assumption."""

import math
import posixpath
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import yaml

from branchwise.datasets import SPLITS
from branchwise.errors import InputError, located
from branchwise.promotion.policy import load_policy
from branchwise.storage import is_uri
from branchwise_pipelines.columns import is_template
from branchwise_pipelines.reading.files import DataFile, list_files
from branchwise_pipelines.recipe import FORMAT_VERSION, SMALL_BACKBONE, Recipe, Splits
from branchwise_pipelines.recipe_file import apply_override
from branchwise_pipelines.starter.guess import label_columns, question_for, text_columns
from branchwise_pipelines.starter.names import RATER, SPLIT_NAMES, words_in
from branchwise_pipelines.starter.profile import SAMPLED_ROWS, Column, Profile, profile

LARGE_MENU = 20
MOST_LISTED = 20
FEW_ROWS = 200
ENOUGH_STEPS = 60
# Characters that may come near the small backbone's 8,192 tokens.
LONG_TEXT = 8000


def _yaml(value: Any) -> str:
    """On one line, and quoted unless it is a plain word, so that users' text stays text."""
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_yaml(key)}: {_yaml(item)}' for key, item in value.items())}}}"
    if not isinstance(value, str):
        return str(value)
    if re.fullmatch(r"[A-Za-z/][\w./-]*", value) and value != "null":
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=sys.maxsize).strip()


def _setting(indent: int, key: str, value: Any, assumed: str = "") -> str:
    return f"{' ' * indent}{_yaml(key)}: {_yaml(value)}" + (f"  # assumed: {assumed}" if assumed else "")


def _mapping(
    found: Profile, chosen_texts: Sequence[str], chosen_labels: Sequence[str]
) -> tuple[list[str], list[Column], list[Column]]:
    columns = [column for column in found.columns if not is_template(column.name)]
    texts = text_columns(columns, chosen_texts, chosen_labels)
    labels = label_columns(columns, chosen_labels, texts)
    conversations = [column for column in texts if column.lists == column.filled]
    turns = max(conversations, key=lambda column: column.characters, default=None)
    plain = [column for column in texts if column not in conversations]
    if turns and (not plain or turns.characters > 2 * sum(column.characters for column in plain)):
        texts = [turns]
        lines = [_setting(4, "turns", turns.name, "a list of turns. Keep out any that give the answer away")]
    elif len(texts := plain) == 1:
        lines = [_setting(4, "state", texts[0].name, "the text that the model reads")]
    else:
        assumed = "all are known before the decision. Remove any that is not"
        lines = [_setting(4, "state", [column.name for column in texts], assumed)]
    if any(RATER.intersection(words_in(c.name)) for c in columns if c not in (*texts, *labels)):
        lines.append("    # one_row_per_rater: true  # if several raters judged each text")

    readable = found.rows - len(found.faults)
    needed = [group[0] for group in (texts, labels) if len(group) == 1 and group[0].filled < readable]
    if needed:
        empty = ", ".join(f"{readable - column.filled:,} with no {column.name!r}" for column in needed)
        lines.append(
            _setting(4, "where", {c.name: {"none_of": ""} for c in needed}, f"leave out rows: {empty}")
        )
    lines.append("    questions:")
    ids = ["_".join(words_in(column.name)) for column in labels]
    for column, name in zip(labels, ids, strict=True):
        guess = question_for(column)
        lines.append(f"      {_yaml(name if name and ids.count(name) == 1 else column.name)}:")
        notes = {
            "type": guess.reason,
            "instructions": "made from the column's name. Your own words teach it faster",
        }
        lines += [_setting(8, key, value, notes.get(key, "")) for key, value in guess.settings.items()]
        lines.append(_setting(8, "label", column.name))
        if len(labels) > 1 and column.filled < readable:
            lines.append(_setting(8, "optional", "true", f"{readable - column.filled:,} rows have no answer"))
    if unused := [column.name for column in found.columns if column not in (*texts, *labels)]:
        lines.append(
            f"    # Not used: {', '.join(map(repr, unused[:30]))}. See `init --text` and `init --label`."
        )
    return lines, texts, labels


def _shares(rows: int) -> tuple[dict[str, float], str]:
    """Of the held-out splits, and why, if they are not the defaults."""
    usual: dict[str, float] = {split: getattr(Splits(), split) for split in SPLITS[1:]}
    if rows < FEW_ROWS:
        why = "there are too few rows for four splits, so `models promote` will need --data or --force"
        return {"validation": 0, "calibration": 0.2, "test": 0.2}, why
    # A hash picks the rows, so a split that only averages the gate's floor falls short half the time.
    floors = load_policy().at_least.by_split()
    needed = {split: math.ceil(150 * floor / rows) / 100 for split, floor in floors.items()}
    raised = {split: share for split, share in needed.items() if share > usual[split]}
    return usual | raised, "smaller splits would be too few for `models promote`" if raised else ""


def _settings(found: Profile, texts: Sequence[Column], labels: Sequence[Column]) -> Iterator[str]:
    if (bad := len(found.faults) / found.rows) > Recipe.model_fields["tolerated_rejects"].default:
        why = f"{len(found.faults):,} broken rows, such as line {found.faults[0].line}, are left out"
        yield _setting(0, "tolerated_rejects", min(1, math.ceil(bad * 150) / 100), why)
    if sum(column.longest for column in texts) > LONG_TEXT:
        yield _setting(0, "too_long", "keep_both_ends", "a state past the token limit loses its middle")
    if any(len(column.labels) >= LARGE_MENU for column in labels):
        yield _setting(
            0, "schema_first_from", LARGE_MENU, "a large menu is fixed, so it goes first and is computed once"
        )
    rows = max((column.filled for column in labels), default=0) or found.rows
    shares, why = _shares(rows)
    if why:
        yield _setting(0, "splits", shares, why)
    batch = 8 if rows < 2000 else 32
    epochs = min(10, math.ceil(ENOUGH_STEPS * batch / ((1 - sum(shares.values())) * rows)))
    yield "train:"
    yield _setting(2, "batch_size", batch)
    yield _setting(2, "epochs", epochs, "few rows need several passes" if epochs > 1 else "")


def _files_setting(files: Sequence[DataFile], root: PurePath | None, whole: str) -> str:
    by_split: dict[str | None, list[str]] = {}
    for file in files if root else ():
        name = posixpath.relpath(file.path, str(root))
        split = next((SPLIT_NAMES[word] for word in reversed(words_in(name)) if word in SPLIT_NAMES), None)
        by_split.setdefault(split, []).append(name)
    if len(by_split) > 1 and "train" in by_split and None not in by_split and len(files) <= MOST_LISTED:
        return _setting(0, "files", by_split, "the files' names say their splits")
    pooled = f"its {len(files)} files are pooled, and then split" if len(files) > 1 else ""
    return _setting(0, "files", PurePath(whole).name if root else whole, pooled)


def starter_recipe(
    location: str, texts: Sequence[str] = (), labels: Sequence[str] = (), overrides: Sequence[str] = ()
) -> str:
    layout: dict[str, Any] = {}
    for override in overrides:
        apply_override(layout, override)
    files = list_files(".", location, any_suffix="format" in layout)
    found = profile(files, layout)
    if not (found.columns or found.are_records):
        fault = f" Line {found.faults[0].line}: {found.faults[0].fault}" if found.faults else ""
        raise InputError(f"There are no rows in {location}.{fault}")
    with located(location):
        mapping, text, label = ([], [], []) if found.are_records else _mapping(found, texts, labels)

    path = (
        PurePosixPath(location.partition("?")[0])
        if is_uri(location)
        else Path(location).expanduser().absolute()
    )
    name = re.sub(r"[^A-Za-z0-9]+", "-", path.name.split(".")[0]).strip("-")[:100] or "model"
    beside = not (is_uri(location) or re.search(r"[*?\[]", str(path.parent)))
    kind = "labelled records" if found.are_records else "rows"
    sample = f"{'the first ' * (found.rows == SAMPLED_ROWS)}{found.rows:,} {kind}"
    header = found.notes.get("header")
    lines = [
        f"# A starter recipe, from {sample}. Check what it assumed, then:",
        "#   branchwise ingest RECIPE --show 3",
        "#   branchwise run RECIPE",
        _setting(0, "version", FORMAT_VERSION),
        _setting(0, "name", name),
        _setting(0, "backbone", SMALL_BACKBONE),
        *([_setting(0, "data_root", str(path.parent))] if beside else []),
        "",
        "sources:",
        "  - "
        + _files_setting(files, path.parent if beside else None, location if is_uri(location) else str(path)),
        *([f"    # assumed: the header is {header}. If not, give init header_line=N"] if header else []),
        *(
            _setting(4, key, value, found.notes.get(key, ""))
            for key, value in found.layout.items()
            if value is not None
        ),
        *mapping,
        "",
        *_settings(found, text, label),
    ]
    return "\n".join(lines) + "\n"
