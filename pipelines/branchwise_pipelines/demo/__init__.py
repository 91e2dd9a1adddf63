"""The demo's recipe and its synthetic support tickets."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from branchwise.storage.home import home
from branchwise_pipelines.demo.tickets import write_tickets
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.recipe.schema import Recipe

SAMPLE_TICKET = "I was charged twice for my March order. Please ring me right away, this cannot wait!"


def prepare(overrides: Sequence[str] = ()) -> Recipe:
    """Writes the tickets and the recipe where a user can read, copy and rerun them."""
    folder = home() / "demo"
    folder.mkdir(exist_ok=True)
    write_tickets(folder)
    recipe_file = shutil.copyfile(Path(__file__).with_name("recipe.yaml"), folder / "recipe.yaml")
    return load_recipe(recipe_file, overrides)


def sample_request(recipe: Recipe) -> dict[str, Any]:
    questions = {
        question_id: mapping.question().model_dump(exclude_none=True)
        for question_id, mapping in recipe.sources[0].questions.items()
    }
    return {"model": "jev-latest", "state": SAMPLE_TICKET, "questions": questions}
