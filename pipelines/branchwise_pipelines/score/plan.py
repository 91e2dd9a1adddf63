"""Everything about a scoring job that is settled, and checked, before Ray starts."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from branchwise.artifacts.dataset import Dataset
from branchwise.artifacts.ref import BaseRef, ImportedRef
from branchwise.errors import InputError, error_prefix
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.model.spec import Precision
from branchwise.rows.columns import cell, find_missing, is_id
from branchwise.rows.recipe import ASKING_KEYS
from branchwise.rows.row import Wanted
from branchwise.rows.source import Layout
from branchwise.scoring.sheet import OutputFormat, Sheet
from branchwise.storage.location import Location, open_filesystem
from branchwise_pipelines.ingest.questions import choose_questions, keep_source_keys
from branchwise_pipelines.recipe.schema import LATER_KEYS, Recipe
from branchwise_pipelines.recipe.stored import read_trained_recipe
from branchwise_pipelines.tables.files import DataFile, list_files
from branchwise_pipelines.tables.inputs import Input
from branchwise_pipelines.tables.mapping.mapper import Mapper

logger = logging.getLogger(__name__)

_ONLY_FOR_TRAINING: Any = {
    **LATER_KEYS,
    "splits": {"stratify", "cross_validate"},
    "train": {"reward_arrays": True, "stages": {"__all__": {"reward_arrays"}}},
}
# It has no bearing on scores, but every stored job's digest holds it.
_NOISE_DRAWS = 4


@dataclass(frozen=True)
class ScoringPlan:
    """What a job scores, with which model and questions, and into which columns."""

    model: ResolvedModel
    precision: Precision
    recipe: Recipe
    mapper: Mapper
    inputs: Sequence[Input]
    is_dataset: bool
    sheet: Sheet

    def fingerprints(self) -> dict[str, str]:
        """Returns digests of what has to be the same for a job to go on where another stopped.

        Stored jobs hold these digests, so a manifest or a recipe must not dump a new field at its default.
        """
        function = self.mapper.function
        code = function.version if function else None
        left_out: Any = {"spec": {"questions": True, "key_order": True}}
        if isinstance(self.model.ref, BaseRef | ImportedRef):  # each machine makes its manifest anew
            left_out["created"] = True
        else:  # its date tells it from any other
            left_out["spec"]["backbone"] = {"files"}
        recipe = self.recipe.model_copy(deep=True)
        for stage in (recipe.train, *recipe.train.stages):
            stage.noise_draws = stage.noise_draws or _NOISE_DRAWS
        columns = [self.sheet.ids, self.sheet.format, self.precision]
        if self.sheet.keeps_text:
            columns.append("--keep-text")
        # Reading raises a manifest's version, and it is still the same model.
        manifest = self.model.manifest.model_copy(update={"format_version": 1})
        parts: dict[str, Any] = {
            "model": manifest.model_dump_json(exclude=left_out),
            "data": [(part.name, part.origin.version()) for part in self.inputs],
            "set of questions": [recipe.model_dump_json(exclude=_ONLY_FOR_TRAINING), code],
            "choice of --id, --format or --precision": columns,
        }
        return {
            name: hashlib.sha256(json.dumps(part).encode()).hexdigest()[:16] for name, part in parts.items()
        }


def _are_requests(file: DataFile) -> bool:
    try:
        is_json = file.format in ("json", "jsonl")
        keys = set(Input(file, Layout(), Wanted()).first_values()) if is_json else set()
        return "state" in keys and not keys.isdisjoint(("questions", "x_ask"))
    except InputError:  # the source's own layout may yet read it
        return False


def make_plan(
    model: str,
    data: str,
    recipe: Recipe | None = None,
    task: str | None = None,
    overrides: Sequence[str] = (),
    ids: Sequence[str] = (),
    output: OutputFormat = "parquet",
    precision: Precision = "auto",
    out: Path | Location | None = None,
    keeps_text: bool = False,
) -> ScoringPlan:
    ingested = Dataset.find(data)
    is_dataset = ingested is not None
    if ingested:
        dataset, split = ingested
        dataset.manifest()  # refuses a newer format
        data = data if split else str(Location(data) / "test")
        recipe = None
        ids = ids or ("file", "line")
    has_format = any(override.startswith("format=") for override in overrides)
    files = list_files(".", data, any_suffix=has_format)
    if out:
        # The scores may be inside the folder that is scored, and a rerun must not take them for data.
        out_folder = Path(open_filesystem(str(out))[1]).resolve()
        files = [file for file in files if not Path(file.path).resolve().is_relative_to(out_folder)]
    if not files:
        raise InputError(f"{data} is inside --out. Choose a new folder for the scores.")
    resolved = fetch_model(model)
    are_requests = is_dataset or _are_requests(files[0])
    trained = read_trained_recipe(resolved.checkpoint)
    without_layout = trained and keep_source_keys(trained, ASKING_KEYS)
    asked = choose_questions(recipe, without_layout, task, overrides, are_requests)
    source = asked.sources[0]

    needed = [] if source.function else source.asking_columns
    first = Input(files[0], source, Wanted(needed, others=True)).first_values()
    if not first and len(files) == 1:
        raise InputError(f"There are no readable rows in {files[0].name}.")
    if first:
        for column in find_missing(first, needed):
            logger.warning("Warning: the first rows of %s have no column %r.", files[0].name, column)
    ids = list(dict.fromkeys(ids)) or [name for name in first if is_id(name) and name not in source.questions]
    with error_prefix(files[0].name):
        examples = {name: cell(first, name) if first else None for name in ids}
    is_typed = (source.format or files[0].format) == "parquet"
    integer_ids = [name for name, value in examples.items() if is_typed and type(value) is int]
    wanted = Wanted([*needed, *ids]) if needed else Wanted(others=True)
    inputs = [Input(file, source, wanted) for file in files]
    try:
        resolved.larger()
    except InputError as error:
        logger.warning("Warning: what it would escalate gets the action review. %s", error)
    manifest = resolved.manifest
    has_actions, escalates = bool(manifest.policies), bool(manifest.escalation)
    sheet = Sheet(output, ids, integer_ids, asked, has_actions, escalates, keeps_text, bool(manifest.words))
    return ScoringPlan(resolved, precision, asked, Mapper(asked, source), inputs, is_dataset, sheet)
