"""The shipped recipes against the public data sets' own row counts and known leaks."""

import json
import math
import re
from pathlib import Path

import pytest

from branchwise import Request
from branchwise.artifacts.checkpoint import Checkpoint
from branchwise.artifacts.dataset import read_records
from branchwise.formats.dataset import SPLITS
from branchwise_pipelines.ingest.job import ingest
from branchwise_pipelines.ingest.questions import choose_questions
from branchwise_pipelines.ingest.sources import list_inputs
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.recipe.stored import read_trained_recipe, write_trained_recipe
from branchwise_pipelines.run import run_recipe, train_recipe
from branchwise_pipelines.tables.mapping.mapper import Mapper

RECIPES = Path(__file__).parents[3] / "pipelines" / "recipes"
DATA = RECIPES.parents[2] / "shared" / "data"

# Records from the files that are not the test file, and from that one.
COUNTS = {
    "ag_news": (12_375, 7_600),
    "banking77": (10_003, 3_080),
    "boolq": (2_299, 970),
    "casino": (900 + 30, 100),
    "chaosnli": (1_062 + 1_113 + 1_075, 452 + 486 + 457),
    "cosmosqa": (2_238, 747),
    "deal_or_no_deal": (11_016, 1_214),
    "goemotions": (1_174, 391),
    "mnli": (7_884, 1_548),
    "politeness": (3_484 + 5_276, 869 + 1_327),
    "smart_home": (2_500, 1_000),
    "sms_spam": (4_102, 1_026),
    "snli": (7_637, 9_824),
    "sst5": (8_538 + 1_101, 2_210),
    "strategyqa": (2_061, 229),
}
FOR_GPUS = ("banking77-4b", "banking77-8b", "general-4b")
FOR_RESULTS = ("ag_news-chat", "banking77-full", "general")
LEAKS = {
    "casino": "Submit-Deal|Accept-Deal|Reject-Deal|Walk-Away|points_scored|issue2",
    "chaosnli": "label_|entropy",
    "deal_or_no_deal": r"<selection>|reward=|item\d=|<eos>",
    "sst5": "__label__",
}


def test_every_shipped_recipe_has_its_counts_here():
    assert {load_recipe(path).name for path in RECIPES.glob("*.yaml")} == {
        *COUNTS,
        *FOR_GPUS,
        *FOR_RESULTS,
        "agent_traces",
    }


@pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not beside the checkout")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "snli" else pytest.mark.slow) for name in COUNTS]
)
def test_a_shipped_recipe_ingests_every_row_and_shows_no_answer(cluster, backbone, name, tmp_path):
    recipe = load_recipe(RECIPES / f"{name}.yaml", [f"data_root={DATA}", f"backbone={backbone}"])
    place, manifest = ingest(recipe)
    dataset = place.download()
    dropped, test = manifest.total("overlapping"), manifest.counts["test"]
    assert (sum(manifest.counts.values()) - test + dropped, test) == COUNTS[name]
    assert (manifest.total("rejected"), dropped) == (0, 7 if name == "banking77" else 0)

    records = [record for split in SPLITS for _, record in read_records(dataset, split)]
    text = "\n".join(json.dumps(record.state, ensure_ascii=False) for record in records)
    if name in LEAKS:
        assert not re.search(LEAKS[name], text)
    if name == "strategyqa":
        facts = [row["facts"] for row in json.loads((DATA / name / "test.json").read_text())]
        assert not any(all(fact in text for fact in own) for own in facts)
    if name == "deal_or_no_deal":
        lines = [line for file in (DATA / name).iterdir() for line in file.read_text().splitlines()]
        deals = sum(bool(re.search(r"reward=\d+ agree", line)) for line in lines)
        assert sum(record.questions["deal"].label for record in records) == deals

    # From what a checkpoint keeps of the recipe, `score` asks a row just what training did.
    write_trained_recipe(recipe, manifest, tmp_path)
    source = recipe.sources[0]
    asked = choose_questions(
        None,
        read_trained_recipe(Checkpoint(tmp_path)),
        source.task,
        [f"function={source.function or 'null'}"],
        False,
    )
    mapper, row = Mapper(asked, asked.sources[0]), next(list_inputs(recipe)[0].rows())
    request = mapper.request(mapper.values(row))
    assert any(Request.model_validate(r.model_dump()) == request for r in records if r.state == request.state)


@pytest.mark.slow
@pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not beside the checkout")
@pytest.mark.parametrize("name", FOR_GPUS)
def test_a_gpu_recipe_trains_a_tiny_backbone_of_its_family_in_bf16(cluster, backbone_of, name):
    small = ["train.steps=2", "train.batch_size=4", "train.validation_records=4", "train.precision=bf16"]
    recipe = load_recipe(
        RECIPES / f"{name}.yaml", [f"data_root={DATA}", f"backbone={backbone_of('qwen3')}", *small]
    )
    result = train_recipe(recipe).dump()
    assert result["steps"] == 2
    assert math.isfinite(result["validation_loss"])


@pytest.mark.slow
def test_the_agent_trace_recipe_is_judged_after_each_turn(cluster, backbone):
    small = [f"backbone={backbone}", "train.steps=2", "train.workers=1"]
    result = run_recipe(load_recipe(RECIPES / "agent_traces.yaml", small)).dump()
    records = [record for _, record in read_records(Path(result["dataset"]), "test")]
    assert {turn: metrics["questions"] for turn, metrics in result["turns"].items()} == {
        str(turn): sum(len(record.state) >= turn for record in records)
        for turn in range(1, max(len(record.state) for record in records) + 1)
    }


def test_the_recipes_for_results_ask_what_their_siblings_do():
    full, short, general, large = (
        load_recipe(RECIPES / f"{name}.yaml")
        for name in ("banking77-full", "banking77", "general", "general-4b")
    )
    assert (full.sources, full.splits, full.schema_first_from) == (
        short.sources,
        short.splits,
        short.schema_first_from,
    )
    # kev trained on BoolQ, so its recipe holds out another Noul.
    alike = [source.model_copy(update={"sample": {}}) for source in general.sources if source.task != "boolq"]
    assert alike == [source for source in large.sources if source.task != "strategyqa"]
    assert "strategyqa" in large.splits.held_out_tasks
    for is_held_out in (True, False):
        own = [s for s in general.sources if (s.task in general.splits.held_out_tasks) == is_held_out]
        assert {q.type for source in own for q in source.questions.values()} == {"choice", "score", "noul"}
