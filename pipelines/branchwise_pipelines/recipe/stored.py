"""The part of its recipe that a checkpoint keeps, so that new rows can be asked what it learned."""

from pathlib import Path

from branchwise.artifacts.checkpoint import RECIPE, Checkpoint
from branchwise.contract.taxonomy import Taxonomy
from branchwise.formats.dataset import DatasetManifest
from branchwise.rows.recipe import ASKING_KEYS, RECIPE_FORMAT
from branchwise.rows.source import Layout
from branchwise_pipelines.recipe.renames import apply_taxonomy
from branchwise_pipelines.recipe.schema import Recipe

LABELLING_KEYS = {"where", "group", "conversation", "one_row_per_rater", "decimal"}
_KEPT = {
    **dict.fromkeys(("name", "max_tokens", "too_long", "redact"), True),
    "sources": {"__all__": ASKING_KEYS | LABELLING_KEYS | set(Layout.model_fields)},
}


def _with_earlier_tasks(recipe: Recipe, earlier: Recipe) -> Recipe:
    """Returns the recipe with the earlier one's sources for the tasks that it does not map itself.

    Labelled records map no columns, so a model that goes on with those alone scores rows as before.
    """
    mapped = [source for source in recipe.sources if source.questions or source.function]
    tasks = set(map(recipe.name_task, mapped))
    inherited = [
        source.model_copy(update={"task": earlier.name_task(source)})
        for source in earlier.sources
        if source.questions and earlier.name_task(source) not in tasks
    ]
    base = recipe if mapped or not inherited else earlier
    sources = [*mapped, *inherited] or recipe.sources
    return base.model_copy(update={"name": recipe.name, "sources": sources})


def write_trained_recipe(
    recipe: Recipe,
    data: DatasetManifest,
    checkpoint: Path,
    parent: Checkpoint | None = None,
    taxonomy: Taxonomy | None = None,
) -> None:
    """Stores the recipe, with the options that were taken from the labels and the parent's other tasks."""
    recipe = recipe.model_copy(deep=True)
    for source, summary in zip(recipe.sources, data.sources, strict=True):
        for name, options in summary.options.items():
            source.questions[name].criteria = dict.fromkeys(options)
    if earlier := read_trained_recipe(parent):
        recipe = _with_earlier_tasks(recipe, earlier)
    if taxonomy:
        recipe = apply_taxonomy(recipe, taxonomy)
    text = recipe.model_dump_json(indent=2, include={"version": True, **_KEPT})  # type: ignore[arg-type]
    (checkpoint / RECIPE).write_text(text + "\n", encoding="utf-8")


def read_trained_recipe(checkpoint: Checkpoint | None) -> Recipe | None:
    if checkpoint is None or not (checkpoint.folder / RECIPE).is_file():
        return None
    return RECIPE_FORMAT.read(Recipe, checkpoint.folder / RECIPE)
