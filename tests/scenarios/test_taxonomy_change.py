"""Three generations of one question's options, through training, the gate, an endpoint and its log."""

import csv
import random
from pathlib import Path

import pytest
import yaml

from branchwise import Decider
from branchwise.artifacts.dataset import Dataset
from branchwise.formats.dataset import SPLITS
from branchwise.loading.resolve import fetch_model
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.run import run_recipe
from calling import call, command, endpoint
from menus import NEW_OPTIONS, OLD_OPTIONS, RENAMED, choice

pytestmark = pytest.mark.slow
CHAMPION = "models:/shelves@champion"
COSTS = {"kind": {"error": 1, "review": 0.4}}


def make_rows(month, count, words, names):
    """Each state has its option's first name in it, and a filler that no other month has."""
    rng, rows = random.Random(month), {}
    while len(rows) < count:
        word = words[len(rows) % len(words)]
        filler = rng.choices(["the", "a", "of", "and", "is"], k=3)
        rows[" ".join([*filler, word, word, word, *["box"] * month])] = names.get(word, word)
    with Path(f"month{month}.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "kind"), *rows.items()])
    return rows


def test_options_are_renamed_merged_and_added_and_then_renamed_again(
    cluster, backbone_of, tmp_path, monkeypatch, capsys
):
    def run(**recipe):
        Path("recipe.yaml").write_text(yaml.safe_dump({"name": "shelves", "baseline": None} | recipe))
        result = run_recipe(load_recipe(Path("recipe.yaml"))).dump()
        capsys.readouterr()
        return result

    def run_on(files, **asked):
        question = {"type": "choice", "instructions": "which box", "label": "kind", **asked}
        source = {"files": files, "state": "text", "questions": {"kind": question}}
        keys = {"splits": {"cross_validate": True, "validation": 0}, "costs": COSTS, "guard": ["script"]}
        return run(backbone=str(backbone_of("bert")), sources=[source], **keys)["model"]

    monkeypatch.chdir(tmp_path)
    make_rows(1, 240, OLD_OPTIONS, {})
    make_rows(2, 240, [*OLD_OPTIONS, "large"], RENAMED)
    live = make_rows(3, 200, [*OLD_OPTIONS, "large"], RENAMED)
    first = run_on("month1.csv")
    assert command(capsys, "models", "promote", first)["promoted"]
    second = run_on(["month1.csv", "month2.csv"], label_map=RENAMED)

    outcomes, right = [], 0
    with endpoint(tmp_path, CHAMPION, "--decisions", "log") as (url, _):
        for number, (state, label) in enumerate(live.items()):
            if number == 20:
                promotion = command(capsys, "models", "promote", second)
                assert promotion["promoted"]
                assert any("'red' becomes 'round'" in note for note in promotion["notes"])
            request = {"model": "shelves", "state": state, "questions": {"kind": choice(OLD_OPTIONS)}}
            _, response, headers = call(url, request)
            while number >= 20 and response["model"] != "shelves/2":  # until the endpoint follows the alias
                _, response, headers = call(url, request)
            answer = response["answers"]["kind"]
            assert list(answer["probabilities"]) == OLD_OPTIONS
            assert sum(answer["probabilities"].values()) == pytest.approx(1)
            right += answer["x_action"] in OLD_OPTIONS and RENAMED.get(answer["x_action"], "small") == label
            late = state.split()[3] if number % 2 else label  # every other one has its old name
            outcomes.append(
                {"request_id": headers["x-typesafe-request-id"], "question": "kind", "label": late}
            )
        assert call(url, {"outcomes": outcomes}, "/v1/outcomes")[0] == 200
    assert right >= 0.9 * sum(label != "large" for label in live.values())

    assert command(capsys, "feedback", "report", "log")["outcomes"]["used"] == len(live)
    exported = command(capsys, "feedback", "records", "log", "--out", "records")
    assert sum(split["labelled"] for split in exported["splits"].values()) == len(live)
    compared = command(capsys, "models", "compare", first, second, "month3.csv")["overall"]
    assert 0.7 < compared["first"]["accuracy"] <= 0.8 < compared["second"]["accuracy"]
    evaluated = command(capsys, "evaluate", first, "month3.csv")
    assert evaluated["accuracy"] == compared["first"]["accuracy"]

    again = {"kind": {"round": "shape"}}
    third = run(start_from=CHAMPION, replay=0.3, sources=[{"decisions": "log"}], label_map=again)
    dataset = Dataset.at(third["dataset"])
    records = [record for split in SPLITS for _, record in dataset.records(split)]
    labels = {each.state: each.questions["kind"].label for each in records if each.questions["kind"].label}
    assert labels == {state: again["kind"].get(label, label) for state, label in live.items()}
    (known,) = fetch_model(third["model"]).manifest.spec.questions
    assert sorted(known.question.outcomes) == ["large", "shape", "small", "square"]
    decider = Decider.load(third["model"])
    for options, name in ((OLD_OPTIONS, "red"), (NEW_OPTIONS, "round"), (known.question.outcomes, "shape")):
        request = {"state": "the a of red red red box box box", "questions": {"kind": choice(options)}}
        assert decider.decide(request)["answers"]["kind"]["x_action"] == name
    assert command(capsys, "evaluate", third["model"], "month1.csv")["accuracy"] > 0.9
