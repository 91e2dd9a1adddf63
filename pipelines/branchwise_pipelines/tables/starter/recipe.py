"""The starter recipe's text: YAML that runs as it is, with a comment on each assumption."""

import glob
import math
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from branchwise.contract.schema import validated
from branchwise.errors import InputError, error_prefix
from branchwise.formats.dataset import SPLITS
from branchwise.lifecycle.policy import load_policy
from branchwise.rows.columns import parse_split_name
from branchwise.rows.source import Layout
from branchwise.storage.location import is_uri
from branchwise_pipelines.recipe.load import apply_override
from branchwise_pipelines.recipe.schema import MULTILINGUAL_ENCODER, RECIPE_FORMAT, Recipe, Splits
from branchwise_pipelines.recipe.teaching import SMALL_ENCODER
from branchwise_pipelines.tables.files import DataFile
from branchwise_pipelines.tables.inputs import detect_format, in_classes
from branchwise_pipelines.tables.starter.backbone import BackboneChoice, choose_backbone
from branchwise_pipelines.tables.starter.column import Column
from branchwise_pipelines.tables.starter.mapping import answered_rows, mapping_lines, setting, state_columns
from branchwise_pipelines.tables.starter.roles import Roles, assign_roles
from branchwise_pipelines.tables.starter.sample import SAMPLED_ROWS, TableSample, find_files, sample_table
from branchwise_pipelines.tables.starter.unlabelled import CHAT_TEACHER, Menu, question_lines

LARGE_MENU = 20
MAX_LISTED = 200
FEW_ROWS = 200
# From here on, the usual share gives a calibration split of a few hundred.
MIN_TO_SET_ASIDE = 3000
MIN_STEPS = 60
# Characters that may come near the small backbone's 8,192 tokens.
LONG_TEXT = 8000


def _shares(rows: int) -> tuple[dict[str, float], list[str]]:
    """Returns the held-out splits' shares, and the reasons why they are not the defaults."""
    usual: dict[str, float] = {split: getattr(Splits(), split) for split in SPLITS[1:]}
    if rows < FEW_ROWS:
        why = "there are too few rows for four splits, so `models promote` will need --data or --force"
        return {"validation": 0, "calibration": 0.2, "test": 0.2}, [why]
    # Rows of one group stay together, so a split that only averages the gate's floor may fall short.
    floors = load_policy().at_least.by_split()
    needed = {split: math.ceil(150 * floor / rows) / 100 for split, floor in floors.items()}
    raised = {split: share for split, share in needed.items() if share > usual[split]}
    return usual | raised, ["smaller splits would be too few for `models promote`"] if raised else []


def _settings(
    sample: TableSample, roles: Roles, backbone: BackboneChoice, menu: Menu | None
) -> Iterator[str]:
    labels = [] if menu else roles.labels
    answered = answered_rows(labels)
    bad = len(sample.faults) / sample.rows
    if labels and answered > max(column.filled for column in labels) and answered < sample.rows:
        why = f"{sample.rows - answered:,} rows that answer no question are left out"
        unanswered = 1 - answered / sample.rows
        yield setting(0, "tolerated_rejects", min(1, math.ceil(150 * unanswered) / 100), why)
    elif bad > Recipe.model_fields["tolerated_rejects"].default:
        why = f"{len(sample.faults):,} broken rows, such as line {sample.faults[0].line}, are left out"
        yield setting(0, "tolerated_rejects", min(1, math.ceil(bad * 150) / 100), why)
    if sum(column.longest for column in roles.texts) > LONG_TEXT:
        yield setting(0, "too_long", "keep_both_ends", "a state past the token limit loses its middle")
    if backbone.name == MULTILINGUAL_ENCODER:
        yield setting(0, "baseline", backbone.name, "the usual one reads only English")
    has_large_menu = any(len(column.labels) >= LARGE_MENU and not column.tags for column in labels)
    if has_large_menu or (menu and len(menu.options) >= LARGE_MENU):
        why = "a large menu is fixed, so a causal model computes it once"
        yield setting(0, "schema_first_from", LARGE_MENU, why)
    rows = max((column.filled for column in labels), default=0) or sample.rows
    shares, reasons = _shares(rows)
    splits: dict[str, Any] = dict(shares) if reasons else {}
    if backbone.is_encoder and not menu and rows < MIN_TO_SET_ASIDE:
        splits["cross_validate"] = "true"
        reasons.append("no rows are set aside for the temperature")
    if not (backbone.questions_vary or menu):
        splits["stratify"] = "true"
        reasons.append("every answer is in training")
    if splits:
        yield setting(0, "splits", splits, "; ".join(reasons))
    batch = 8 if rows < 2000 else 32
    training_rows = (1 - sum(shares.values())) * rows
    epochs = min(10, math.ceil(MIN_STEPS * batch / training_rows))
    if backbone.is_encoder:
        yield "# The encoder's head is fitted exactly. These apply with `tune: lora`, or a causal backbone."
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


def _files_setting(files: Sequence[DataFile], root: PurePath | None, whole: str, are_all: bool) -> str:
    names = [posixpath.relpath(file.path, str(root)) if root else file.name for file in files]
    by_split: dict[str | None, list[str]] = {}
    for name in names:
        by_split.setdefault(parse_split_name(name), []).append(name)
    are_split = len(by_split) > 1 and "train" in by_split and None not in by_split
    if are_split and (not are_all or (root and len(files) <= MAX_LISTED)):
        return setting(0, "files", by_split, "the files' names say their splits")
    pooled = f"its {len(files)} files are pooled, and then split" if len(files) > 1 else ""
    if not are_all:
        return setting(0, "files", names, pooled)
    return setting(0, "files", PurePath(whole).name if root else whole, pooled)


def _folders_setting(files: Sequence[DataFile], location: str, whole: str) -> str:
    """Returns `files` for text files, which are too many to list. `whole` is the recipe's name for them."""
    by_split: dict[str | None, dict[str, None]] = {}
    for file in files:
        if file.classes:
            folders = posixpath.relpath(file.name, location.partition("?")[0]).split("/")[:-1]
            folder = "/".join(folders[: max(0, len(folders) - len(file.classes))])
            by_split.setdefault(parse_split_name(folder), {})[posixpath.join(whole, folder)] = None
    if len(by_split) > 1 and "train" in by_split and None not in by_split and not glob.has_magic(whole):
        listed = {split: list(folders) for split, folders in by_split.items()}
        return setting(0, "files", listed, "each file is one text, and the folders name its split and label")
    return setting(0, "files", whole, "each file is one text, and its folder's name is its `label`")


def _withheld(files: Sequence[DataFile], labels: Sequence[Column]) -> list[DataFile]:
    """Returns the files, beside a training file, whose labels are all missing or -1."""
    labelled = set().union(*(column.labelled_files for column in labels))
    is_training = [parse_split_name(file.name) == "train" for file in files]
    if not any(is_training[number] for number in labelled):
        return []
    sampled = enumerate(files[:SAMPLED_ROWS])
    return [file for number, file in sampled if number not in labelled and not is_training[number]]


def starter_recipe(
    location: str,
    texts: Sequence[str] = (),
    labels: Sequence[str] = (),
    overrides: Sequence[str] = (),
    menu: Menu | None = None,
    teacher: str | None = None,
) -> str:
    """Returns the recipe's text. Given a `menu`, the rows need no labels, since a teacher answers them."""
    layout: dict[str, Any] = {}
    for override in overrides:
        apply_override(layout, override)
    files = find_files(location, layout)
    are_documents = detect_format(files[0], validated(Layout, layout)) == "text"
    if are_documents:
        texts = texts or ["text"]
        files = files if menu else in_classes(files)

    def inspect_files(files: Sequence[DataFile]) -> tuple[TableSample, Roles]:
        sample = sample_table(files, layout, [*texts, *labels])
        if sample.records:
            return sample, Roles([], [], None)
        if not sample.columns:
            fault = f" Line {sample.faults[0].line}: {sample.faults[0].fault}" if sample.faults else ""
            raise InputError(f"There are no rows in {location}.{fault}")
        with error_prefix(location):
            roles = assign_roles(sample, texts, labels, needs_labels=not menu)
        return sample, roles._replace(texts=state_columns(roles.texts))

    sample, roles = inspect_files(files)
    if menu and (sample.records or len(roles.labels) > 1):
        raise InputError(
            "Options make one question about a table's rows, so they go with at most one --label."
        )
    withheld = [] if menu or are_documents else _withheld(files, roles.labels)
    if withheld:
        files = [file for file in files if file not in withheld]
        sample, roles = inspect_files(files)
    with error_prefix(location):
        given = question_lines(menu, roles.labels[0].name if roles.labels else None) if menu else None
        mapping = [] if sample.records else list(mapping_lines(sample, roles, given))
    backbone = choose_backbone(sample, roles)
    # A `format` makes every file in a folder count as data, so those that do are listed.
    are_all = not withheld and not ("format" in sample.notes and files[0].name != location)

    whole = location if is_uri(location) else str(Path(location).expanduser().absolute())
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
        listed = _folders_setting([] if menu else files, location, path.name if root else whole)
    else:
        listed = _files_setting(files, root, whole, are_all)
    lines += ["", "sources:", f"  - {listed}"]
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
    lines += _settings(sample, roles, backbone, menu)
    return "\n".join(lines) + "\n"
