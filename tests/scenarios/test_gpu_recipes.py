"""The GPU recipes on CPU workers, from a small kev on the hub and an empty cache to the endpoint."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest

from branchwise.formats.manifest import Manifest
from calling import call, endpoint
from commands import branchwise
from hub import shard
from published import as_kev, save_any2jev, save_chat_model

RECIPES = Path(__file__).parents[2] / "pipelines" / "recipes"
DATA = RECIPES.parents[2] / "shared" / "data"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not beside the checkout"),
]
# A cap on the whole run would leave the larger recipe's second stage out.
STEPS = {
    "banking77-4b": ["train.steps=4"],
    "banking77-8b": ["train.stages.0.steps=4", "train.stages.1.steps=4"],
}


def sample_of_banking77(root):
    """A tiny tokenizer spells the menu in thousands of tokens, so a few intents must do."""
    (root / "banking77").mkdir()
    for name in ("train.csv", "test.csv"):
        with (DATA / "banking77" / name).open(newline="", encoding="utf-8") as file:
            header, *rows = csv.reader(file)
        with (root / "banking77" / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *(row for row in rows if row[1].startswith("card_a"))])
    return root


@pytest.mark.parametrize("name", STEPS)
def test_a_gpu_recipe_ends_in_a_version_that_answers(hub, tmp_path, monkeypatch, name):
    monkeypatch.setenv("BRANCHWISE_HOME", str(tmp_path / "home"))
    base = save_chat_model(tmp_path / "base", "qwen3_5")
    save_any2jev(base, tmp_path / "any2jev")
    kev = as_kev(tmp_path / "any2jev", tmp_path / "kev", base=hub.publish("tiny/qwen3.5", shard(base)))
    overrides = [
        f"data_root={sample_of_banking77(tmp_path)}",
        f"start_from=hub:{hub.publish('tiny/kev', kev)}",
        "train.workers=2",
        *STEPS[name],
    ]
    result = json.loads(branchwise("run", RECIPES / f"{name}.yaml", *overrides, "--json").stdout)
    assert result["model"] == f"models:/{name}/1"
    assert all(result["checks"][check]["passed"] for check in ("isolation", "packed", "forgery"))
    weights = Manifest.read(Path(result["checkpoint"])).weights
    assert weights == {"banking77-4b": "adapter", "banking77-8b": "full+adapter"}[name]

    shutil.rmtree(os.environ["HF_HUB_CACHE"])  # as on a serving node
    question = {"type": "choice", "criteria": {"card_arrival": None, "exchange_rate": None}}
    request = {"model": "jev-latest", "state": "Where is my card?", "questions": {"intent": question}}
    with endpoint(tmp_path, result["model"]) as (url, _):
        status, body, _ = call(url, request)
    assert (status, body["model"]) == (200, f"{name}/1")
    assert sum(body["answers"]["intent"]["probabilities"].values()) == pytest.approx(1, abs=1e-3)
