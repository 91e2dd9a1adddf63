"""Loading a recipe so that a missing file is reported before Ray starts."""

from collections.abc import Sequence
from pathlib import Path

from branchwise.errors import error_prefix
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.recipe.schema import Recipe


def recipe_with_its_files(path: Path, overrides: Sequence[str], is_resumed: bool = False) -> Recipe:
    """A resumed run has its data set already, and needs no file."""
    recipe = load_recipe(path, overrides)
    if is_resumed:
        return recipe
    # Only now, so that a recipe's own errors do not wait for the readers' libraries.
    from branchwise_pipelines.ingest.reviews import read_reviews
    from branchwise_pipelines.ingest.sources import list_inputs

    with error_prefix(str(path)):
        list_inputs(recipe)
        read_reviews(recipe)
    return recipe
