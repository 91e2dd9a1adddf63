"""The part of its recipe that a checkpoint keeps, so that new rows can be asked what it learned."""

from pathlib import Path

from branchwise.contract.content import load_json, validated
from branchwise.datasets import DatasetManifest
from branchwise.errors import located
from branchwise_pipelines.recipe import Recipe

FILE = "recipe.json"
_KEPT = {
    **dict.fromkeys(("name", "max_tokens", "too_long", "redact"), True),
    "sources": {"__all__": {"files", "dataset", "task", "function", "state", "turns", "questions"}},
}


def write_trained_recipe(recipe: Recipe, data: DatasetManifest, checkpoint: Path) -> None:
    """With the options that were taken from the labels written out."""
    recipe = recipe.model_copy(deep=True)
    for source, summary in zip(recipe.sources, data.sources, strict=True):
        for name, options in summary.options.items():
            source.questions[name].criteria = dict.fromkeys(options)
    text = recipe.model_dump_json(indent=2, include={"version": True, **_KEPT})  # type: ignore[arg-type]
    (checkpoint / FILE).write_text(text + "\n", encoding="utf-8")


def read_trained_recipe(checkpoint: Path | None) -> Recipe | None:
    if checkpoint is None or not (checkpoint / FILE).is_file():
        return None
    with located(str(checkpoint / FILE)):
        return validated(Recipe, load_json((checkpoint / FILE).read_bytes()))
