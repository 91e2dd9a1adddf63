"""The starter recipe's text: YAML that runs as it is, with a comment on each assumption."""

import glob
import logging
import math
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from branchwise.contract.schema import validated
from branchwise.errors import InputError, error_prefix
from branchwise.formats.dataset import SPLITS
from branchwise.rows.columns import parse_split_name
from branchwise.rows.source import Layout
from branchwise.storage.location import is_uri
from branchwise_pipelines.recipe.load import apply_override
from branchwise_pipelines.recipe.schema import MULTILINGUAL_ENCODER, RECIPE_FORMAT, Recipe
from branchwise_pipelines.recipe.teaching import SMALL_ENCODER
from branchwise_pipelines.tables.files import DataFile
from branchwise_pipelines.tables.inputs import detect_format, keep_labelled_files
from branchwise_pipelines.tables.starter.backbone import BackboneChoice, choose_backbone, estimate_time
from branchwise_pipelines.tables.starter.column import Column
from branchwise_pipelines.tables.starter.held_out import choose_splits, find_rare_answers
from branchwise_pipelines.tables.starter.mapping import mapping_lines, setting, state_columns
from branchwise_pipelines.tables.starter.roles import Roles, assign_roles
from branchwise_pipelines.tables.starter.sample import SAMPLED_ROWS, TableSample, find_files, sample_table
from branchwise_pipelines.tables.starter.unlabelled import CHAT_TEACHER, Menu, question_lines

LARGE_MENU = 20
MAX_LISTED = 200
MIN_STEPS = 60
MAX_RARE_ANSWERS_NAMED = 3
# Characters that may come near the token limit: the small causal model's 8,192, or an encoder's 32,768.
LONG_TEXT = 8000
LONG_TEXT_FOR_AN_ENCODER = 32_000

Files = tuple[str | list[str] | dict[str | None, Any], str]
"""A source's `files`, and what was assumed."""

logger = logging.getLogger(__name__)


def _tell(advice: str) -> str:
    """Logs it, since the recipe usually goes to a file unread, and returns it as a comment."""
    logger.warning("%s", advice)
    return f"# {advice}"


def _settings(
    name: str, sample: TableSample, roles: Roles, backbone: BackboneChoice, menu: Menu | None, has_test: bool
) -> Iterator[str]:
    labels = [] if menu else roles.labels
    bad = len(sample.faults) / sample.rows
    if bad > Recipe.model_fields["tolerated_rejects"].default:
        why = f"{len(sample.faults):,} broken rows, such as line {sample.faults[0].line}, are left out"
        yield setting(0, "tolerated_rejects", min(1, math.ceil(bad * 150) / 100), why)
    longest = sum(column.longest for column in roles.state)
    if longest > (LONG_TEXT_FOR_AN_ENCODER if backbone.is_encoder else LONG_TEXT):
        limit = "32,768 tokens" if backbone.is_encoder else "the token limit"
        yield setting(0, "too_long", "keep_both_ends", f"a state past {limit} loses its middle")
    if backbone.name == MULTILINGUAL_ENCODER:
        yield setting(0, "baseline", backbone.name, "the usual one reads only English")
    has_large_menu = any(len(column.labels) >= LARGE_MENU and not column.tags for column in labels)
    if has_large_menu or (menu and len(menu.options) >= LARGE_MENU):
        why = "a large menu is fixed, so a causal model computes it once"
        yield setting(0, "schema_first_from", LARGE_MENU, why)
    rows = (
        (max((column.filled for column in labels), default=0) or sample.rows) * sample.all_rows // sample.rows
    )
    is_fixed = backbone.is_encoder and not menu
    rare = [] if menu else find_rare_answers(sample, roles)
    splits, reasons = choose_splits(rows, rare[0].share if rare else None, has_test, is_fixed)
    for answer in rare[:MAX_RARE_ANSWERS_NAMED]:
        yield _tell(answer.advise(name, rows, splits, is_fixed))
    training_rows = (1 - sum(splits[split] for split in SPLITS[1:])) * rows
    if is_fixed or (rare and not sample.records):
        splits["stratify"] = "true"
        reasons.append("every answer is in training")
    if reasons:
        yield setting(0, "splits", splits, "; ".join(reasons))
    batch = 8 if rows < 2000 else 32
    epochs = min(10, math.ceil(MIN_STEPS * batch / training_rows))
    if backbone.is_encoder:
        yield "# The encoder's head is fitted exactly. These apply with `tune: lora`, or a causal backbone."
    else:
        # Each row is also answered about twice, at a third of the cost.
        time = estimate_time(sample, roles, epochs * training_rows + 2 * rows / 3)
        yield _tell(f"A causal model will take {time} on this machine's CPU. A GPU is many times faster.")
    yield "train:"
    yield setting(2, "batch_size", batch)
    yield setting(2, "epochs", epochs, "few rows need several passes" if epochs > 1 else "")


def _teacher_lines(menu: Menu, teacher: str | None, backbone: BackboneChoice) -> Iterator[str]:
    if teacher:
        yield setting(0, "teacher", teacher)
    elif len(menu.options) >= LARGE_MENU:
        encoder = backbone.name if backbone.is_encoder else SMALL_ENCODER
        why = "a small chat model loses its way in so long a menu. Name a large one if you have it"
        yield setting(0, "teacher", f"base:{encoder}", why)
    else:
        why = "it takes 7 GB of memory, and on a CPU a second or more for each row. A larger one is better"
        yield setting(0, "teacher", CHAT_TEACHER, why)
    yield "# reviewed: [review-1.xlsx]  # once a person has filled in a sheet from `branchwise review`"


def _list_files(files: Sequence[DataFile], root: PurePath | None, whole: str, are_all: bool) -> Files:
    names = [posixpath.relpath(file.path, str(root)) if root else file.name for file in files]
    by_split: dict[str | None, list[str]] = {}
    for name in names:
        by_split.setdefault(parse_split_name(name), []).append(name)
    are_split = len(by_split) > 1 and "train" in by_split and None not in by_split
    if are_split and (not are_all or (root and len(files) <= MAX_LISTED)):
        return by_split, "the files' names say their splits"
    pooled = f"its {len(files)} files are pooled, and then split" if len(files) > 1 else ""
    if not are_all:
        return names, pooled
    return PurePath(whole).name if root else whole, pooled


def _list_folders(files: Sequence[DataFile], location: str, whole: str) -> Files:
    """Returns `files` for text files, which are too many to list. `whole` is the recipe's name for them."""
    by_split: dict[str | None, dict[str, None]] = {}
    for file in files:
        if file.classes:
            folders = posixpath.relpath(file.name, location.partition("?")[0]).split("/")[:-1]
            folder = "/".join(folders[: max(0, len(folders) - len(file.classes))])
            by_split.setdefault(parse_split_name(folder), {})[posixpath.join(whole, folder)] = None
    if len(by_split) > 1 and "train" in by_split and None not in by_split and not glob.has_magic(whole):
        listed = {split: list(folders) for split, folders in by_split.items()}
        return listed, "each file is one text, and the folders name its split and label"
    return whole, "each file is one text, and its folder's name is its `label`"


def _find_withheld(files: Sequence[DataFile], labels: Sequence[Column]) -> list[DataFile]:
    """Returns the files, beside a training file, whose labels are all missing or -1."""
    labelled = set().union(*(column.labelled_files for column in labels))
    is_training = [parse_split_name(file.name) == "train" for file in files]
    if not any(is_training[number] for number in labelled):
        return []
    sampled = enumerate(files[:SAMPLED_ROWS])
    return [file for number, file in sampled if number not in labelled and not is_training[number]]


def _make_absolute(location: str) -> str:
    return location if is_uri(location) else str(Path(location).expanduser().absolute())


def starter_recipe(
    location: str,
    texts: Sequence[str] = (),
    labels: Sequence[str] = (),
    overrides: Sequence[str] = (),
    menu: Menu | None = None,
    teacher: str | None = None,
    test: str | None = None,
) -> str:
    """Returns the recipe's text. Given a `menu`, the rows need no labels, since a teacher answers them."""
    layout: dict[str, Any] = {}
    for override in overrides:
        apply_override(layout, override)
    files = find_files(location, layout)
    tests = find_files(test, layout) if test else []
    held_out = {file.path for file in tests}
    holds_tests = any(file.path in held_out for file in files)
    files = [file for file in files if file.path not in held_out]
    if not files:
        raise InputError(f"--test takes all of {location}, which leaves nothing to train on.")
    are_documents = detect_format(files[0], validated(Layout, layout)) == "text"
    if are_documents:
        texts = texts or ["text"]
        files = files if menu else keep_labelled_files(files)

    def inspect_files(files: Sequence[DataFile]) -> tuple[TableSample, Roles]:
        sample = sample_table(files, layout, [*texts, *labels])
        if sample.records:
            return sample, Roles([], [], None)
        if not sample.columns:
            fault = f" Line {sample.faults[0].line}: {sample.faults[0].fault}" if sample.faults else ""
            raise InputError(f"There are no rows in {location}.{fault}")
        with error_prefix(location):
            roles = assign_roles(sample, texts, labels, needs_labels=not menu)
        if test and roles.features:
            tested = sample_table(tests[:1], sample.layout).by_name
            features = [column for column in roles.features if column.name in tested]
            roles = roles._replace(features=features if features or roles.texts else roles.features)
        return sample, roles._replace(texts=state_columns(roles.texts))

    sample, roles = inspect_files(files)
    if menu and (sample.records or len(roles.labels) > 1):
        raise InputError(
            "Options make one question about a table's rows, so they go with at most one --label."
        )
    if test and isinstance(sample.layout.get("rows_at"), dict):
        raise InputError(f"{location} names its own splits. Leave out --test, or give rows_at=KEY.")
    withheld = [] if menu or are_documents else _find_withheld(files, roles.labels)
    if withheld:
        files = [file for file in files if file not in withheld]
        sample, roles = inspect_files(files)
    with error_prefix(location):
        given = question_lines(menu, roles.labels[0].name if roles.labels else None) if menu else None
        mapping = [] if sample.records else list(mapping_lines(sample, roles, given))
    backbone = choose_backbone(sample, roles)
    # A `format` makes every file in a folder count as data, so those that do are listed.
    are_all = not (withheld or holds_tests) and not ("format" in sample.notes and files[0].name != location)

    whole = _make_absolute(location)
    path = PurePosixPath(location.partition("?")[0] if is_uri(location) else whole)
    name = re.sub(r"[^A-Za-z0-9]+", "-", path.name.split(".")[0]).strip("-")[:100] or "model"
    beside = not (is_uri(location) or re.search(r"[*?\[]", str(path.parent)))
    kind = "labelled records" if sample.records else "rows"
    seen = f"{sample.rows:,} {kind}"
    if sample.rows == SAMPLED_ROWS:
        seen = f"the first {seen}"
    lines = [
        f"# A starter recipe, from {seen}. Check what it assumed, then:",
        "#   branchwise ingest RECIPE --show 3",
        "#   branchwise run RECIPE",
        setting(0, "version", RECIPE_FORMAT.version),
        setting(0, "name", name),
        setting(0, "backbone", backbone.name, backbone.reason),
    ]
    root = path.parent if beside else None
    if root:
        lines.append(setting(0, "data_root", str(root)))
    if are_documents:
        listed, assumed = _list_folders([] if menu else files, location, path.name if root else whole)
    else:
        listed, assumed = _list_files(files, root, whole, are_all)
    if test:
        test = _make_absolute(test)
        if root and PurePosixPath(test).is_relative_to(root):
            test = str(PurePosixPath(test).relative_to(root))
        listed = {**(listed if isinstance(listed, dict) else {"train": listed}), "test": test}
    lines += ["", "sources:", f"  - {setting(0, 'files', listed, assumed)}"]
    for file in withheld[:10]:
        lines.append(f"    # Left out, since its labels are withheld: {file.name!r}")
    if header := sample.notes.get("header"):
        lines.append(f"    # assumed: the header is {header}. If not, give init header_line=N")
    if last := sample.notes.get("subheaders"):
        lines.append(f"    # assumed: the header goes on to line {last}. If not, give init header_rows=1")
    for key, value in sample.layout.items():
        if value is not None:
            lines.append(setting(4, key, value, sample.notes.get(key, "")))
    lines += [*mapping, ""]
    if menu:
        lines += _teacher_lines(menu, teacher, backbone)
    lines += _settings(name, sample, roles, backbone, menu, isinstance(listed, dict) and "test" in listed)
    return "\n".join(lines) + "\n"
