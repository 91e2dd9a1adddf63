"""A pretrained backbone that learned a long menu answers its subsets as well."""

import csv
import random
from pathlib import Path

import pytest

from branchwise import Decider
from branchwise.formats.manifest import Manifest
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.run import run_recipe

DATA = Path(__file__).parents[3] / "shared/data/banking77"
QUESTION = {"type": "choice", "instructions": "What is the intent?"}


def read_rows(split):
    with (DATA / f"{split}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def accuracy(decider, rows, intents, size):
    def request(row):
        others = [intent for intent in intents if intent != row["category"]]
        menu = [*random.Random(row["category"]).sample(others, size - 1), row["category"]]
        return {"state": row["text"], "questions": {"q": QUESTION | {"criteria": dict.fromkeys(menu)}}}

    answers = [response["answers"]["q"] for response in decider.decide_many(map(request, rows))]
    assert all("x_action" in answer and "x_warnings" not in answer for answer in answers)
    return sum(a["choice"] == row["category"] for a, row in zip(answers, rows, strict=True)) / len(rows)


@pytest.mark.slow
@pytest.mark.skipif(not DATA.is_dir(), reason="Banking77 is not here")
def test_subsets_of_21_intents_are_as_accurate_and_keep_their_action(cluster, tmp_path):
    rng = random.Random(0)
    intents = rng.sample(sorted({row["category"] for row in read_rows("train")}), 21)
    source = {
        "files": str(DATA / "train.csv"),
        "state": "text",
        "where": {"category": intents},
        "sample": 0.4,
        "questions": {"intent": QUESTION | {"label": "category"}},
    }
    recipe = Recipe(
        name="menus",
        sources=[source],
        schema_first_from=20,
        costs={"intent": {"error": 5, "review": 1}},
        train={"batch_size": 16, "epochs": 2, "workers": 1},
    )
    folder = Path(run_recipe(recipe).dump()["checkpoint"])
    rows = rng.sample([row for row in read_rows("test") if row["category"] in intents], 200)
    decider = Decider.load(folder)
    by_size = {size: accuracy(decider, rows, intents, size) for size in (21, 19, 6, 2)}
    print(by_size)
    assert by_size[21] > 0.75 and min(by_size.values()) > by_size[21] - 0.03

    # As a release that listed no questions stored it.
    manifest = Manifest.read(folder)
    manifest.spec.questions = None
    manifest.write(folder)
    assert accuracy(Decider.load(folder), rows, intents, 19) == by_size[19]
