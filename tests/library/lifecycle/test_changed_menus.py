"""Registered versions before and after a change of options: their callers, comparisons and outcomes."""

import json
import random

import pandas
import pyarrow.parquet
import pytest

from aliases import point
from branchwise import Decider
from branchwise.artifacts import weights
from branchwise.artifacts.dataset import Dataset
from branchwise.contract.costs import ActionPolicy
from branchwise.contract.requests import Request
from branchwise.contract.taxonomy import Taxonomy
from branchwise.formats.dataset import SPLITS, DatasetManifest
from branchwise.formats.manifest import Calibration, Manifest
from branchwise.lifecycle.judge import Champion, judge
from branchwise.lifecycle.policy import load_policy
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.loading.loaded import LoadedModel
from branchwise.loading.resolve import fetch_model
from branchwise.model.spec import DEFAULT_ENGINE
from branchwise.registry.versions import Registry
from branchwise.rows.reader import RowReader
from branchwise.rows.recipe import KeptRecipe
from branchwise.scoring.rows import RowScorer
from branchwise.scoring.sheet import Sheet
from branchwise.storage.location import Location
from branchwise_pipelines.decision_log.join import LogReader
from branchwise_pipelines.decision_log.menus import rename_case
from branchwise_pipelines.decision_log.outcomes import OutcomeCounts
from branchwise_pipelines.ingest.entries import STORED
from branchwise_pipelines.ingest.preview import kept_entries
from branchwise_pipelines.ingest.renaming import rename_dataset
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.train.driver import setup
from branchwise_pipelines.train.driver.taxonomy import TaxonomyChange, note_renames, rename_policies
from branchwise_serve.ingress.log_entries import LogLineMaker
from calling import command
from logged import answered, decision, match, outcome, write_log
from menus import NEW, NEW_OPTIONS, OLD, OLD_OPTIONS, RENAMED, choice, record_of, trained_choice
from tiny import random_encoder, text

STATES = list(dict.fromkeys(text(random.Random(seed), 6) for seed in range(40)))
COSTS = {"error": 1, "review": 0.9, "matrix": {"call": {"small": 0.1}}}


@pytest.fixture(scope="module")
def versions(backbone_of, tmp_path_factory):
    """The old menu, the new one with no declaration, and the new one. The first is the champion."""
    registry, uris = Registry(), []
    for known in (OLD, trained_choice(NEW_OPTIONS), NEW):
        model = random_encoder(backbone_of("bert"), "apart", questions={"kind": known.question.model_dump()})
        manifest = Manifest(
            name="changing",
            spec=model.spec.model_copy(update={"questions": [known]}),
            weights="adapter",
            calibration=Calibration(temperature=3, questions=100),
            policies=[ActionPolicy(name="kind", question=known.question, costs=COSTS)],
        )
        weights.save(model, manifest, [], folder := tmp_path_factory.mktemp("changing"))
        with registry.run("changing") as run:
            uris.append(registry.register(folder, run, {}).uri)
    point(uris[0])
    return uris


def ask(uri, options):
    requests = [{"state": state, "questions": {"q": choice(options)}} for state in STATES]
    return [response["answers"]["q"] for response in Decider.load(uri).decide_many(requests)]


def test_a_caller_with_the_old_menu_gets_the_same_decision_in_its_own_names(versions):
    names = {"round": "red", "square": "green", "small": "small"}
    for old, new in zip(ask(versions[2], OLD_OPTIONS), ask(versions[2], list(names)), strict=True):
        assert list(old["probabilities"]) == OLD_OPTIONS
        expected = {names[name]: p for name, p in new["probabilities"].items()}
        assert old["probabilities"] == pytest.approx(expected | {"blue": 0}, abs=1e-6)
        assert old["choice"] == names[new["choice"]]
        assert old["x_action"] == names.get(new["x_action"], new["x_action"]) != "review"
        assert [warning["type"] for warning in old["x_warnings"]] == ["merged_option"]
    assert {answer["x_action"] for answer in ask(versions[1], OLD_OPTIONS)} == {"review"}


def test_the_columns_of_score_follow_an_old_menu(versions):
    source = {"files": "a.csv", "state": "text", "questions": {"q": choice(OLD_OPTIONS)}}
    recipe = KeptRecipe(sources=[source])
    loaded = LoadedModel(fetch_model(versions[2]), DEFAULT_ENGINE)
    scored = RowScorer(loaded, recipe, RowReader(recipe, recipe.sources[0])).score(STATES, None)
    table = pandas.DataFrame(Sheet("csv", [], [], recipe, True).table(scored).to_pydict())
    for (_, row), answer in zip(table.iterrows(), ask(versions[2], OLD_OPTIONS), strict=True):
        assert (row["q"], row["q.action"]) == (answer["choice"], answer["x_action"])
        chances = {name: row[f"q.p.{name}"] for name in OLD_OPTIONS}
        assert chances == pytest.approx(answer["probabilities"], abs=1e-6)


def test_the_log_keeps_an_old_callers_names_and_what_its_own_action_stood_for(versions):
    request = Request(state="a box", questions={"q": choice(OLD_OPTIONS)})
    response = {"answers": {"q": ask(versions[2], OLD_OPTIONS)[0] | {"x_action": "green"}}}
    line = LogLineMaker(fetch_model(versions[2]), []).make_line(decision().request_id, request, response, {})
    logged = json.loads(line)["answers"]["q"]
    assert (list(logged["question"]["criteria"]), logged["acted_on"]) == (OLD_OPTIONS, "green")


@pytest.mark.parametrize("options", [OLD_OPTIONS, NEW_OPTIONS])
def test_the_earlier_version_is_measured_as_it_is_served_on_either_names(versions, options, tmp_path, capsys):
    labels = [options[number % 4] for number in range(len(STATES))]
    lines = [record_of(options, state, label=y).as_json() for state, y in zip(STATES, labels, strict=True)]
    (file := tmp_path / "records.jsonl").write_text("\n".join(lines))
    served = [dict.fromkeys(NEW_OPTIONS, 0) for _ in STATES]
    for chances, answer in zip(served, ask(versions[0], OLD_OPTIONS), strict=True):
        for name, p in answer["probabilities"].items():
            chances[RENAMED.get(name, name)] += p
    right = [max(p, key=p.get) == RENAMED.get(y, y) for p, y in zip(served, labels, strict=True)]
    accuracy = pytest.approx(sum(right) / len(right))

    forward = command(capsys, "models", "compare", versions[0], versions[2], file)
    assert forward["overall"]["first"]["accuracy"] == accuracy
    assert "'red' becomes 'round'; 'blue' and 'green' become 'square'; 'large' is new" in forward["notes"][0]
    backward = command(capsys, "models", "compare", versions[2], versions[0], file)
    assert backward["overall"]["second"] == forward["overall"]["first"]
    latest = command(capsys, "evaluate", versions[2], file)
    assert latest["accuracy"] == pytest.approx(forward["overall"]["second"]["accuracy"])
    if options == NEW_OPTIONS:
        assert command(capsys, "evaluate", versions[0], file)["accuracy"] == accuracy


def test_the_gate_follows_a_declaration_and_asks_for_one_that_is_missing(versions):
    def verdict(uri):
        records = [("a file", record_of(NEW_OPTIONS, state, label="round")) for state in STATES[:6]]
        older = [("its own", record_of(OLD_OPTIONS, state, label="blue")) for state in STATES[6:9]]
        champion = Champion(versions[0], fetch_model(versions[0]), older)
        found = judge(fetch_model(uri), records, load_policy(), champion, LocalPredictor()).verdict
        return {rule.name: rule for rule in found.rules}, "\n".join(found.notes)

    rules, notes = verdict(versions[2])
    assert rules["keeps_costs"].passed
    assert "on 9 questions" in rules["overall.accuracy"].detail
    assert "'red' becomes 'round'" in notes
    assert "label_map" not in notes

    rules, notes = verdict(versions[1])
    assert not rules["keeps_costs"].passed
    assert "the menu of 'kind' has changed" in rules["keeps_costs"].detail
    assert "'red', 'blue' and 'green' are gone; 'round', 'square' and 'large' are new" in notes
    assert 'label_map:\n    "kind":\n      "red": "round"' in notes


def test_late_outcomes_of_either_age_settle_decisions_of_either_version(versions, tmp_path):
    old = answered(choice(OLD_OPTIONS), [0.1, 0.6, 0.2, 0.1], "blue")
    new = answered(choice(NEW_OPTIONS), [0.1, 0.1, 0.7, 0.1], "square")
    translated = answered(choice(OLD_OPTIONS), [0.1, 0, 0.8, 0.1], "green", warnings=["merged_option"])
    sent = [
        # The version, its answer, the outcome, whether that confirms the answer, and the record's label.
        (0, old, "square", True, "square"),
        (0, old, "green", False, "square"),
        (0, old, "Round", False, "round"),
        (0, old, "large", False, "large"),
        (2, new, "blue", True, "square"),
        (2, new, "red", False, "round"),
        (2, translated, "blue", True, "square"),
    ]
    decisions = [decision(model=versions[number], kind=answer) for number, answer, *_ in sent]
    outcomes = [outcome(of, "kind", label=row[2]) for of, row in zip(decisions, sent, strict=True)]
    reader, counts = LogReader(write_log(tmp_path, decisions, outcomes)), OutcomeCounts()
    cases = list(reader.join(counts, reader.find_new_options()))
    assert counts.fates == {"used": len(sent)}
    for case, (*_, is_right, label) in zip(cases, sent, strict=True):
        assert case.known["kind"].confirms(case.decision.answers["kind"]) == is_right
        question = case.record().questions["kind"]
        assert (question.outcomes, question.label) == (NEW_OPTIONS, label)


def test_one_outcome_is_enough_for_an_option_that_the_recipe_names(tmp_path):
    made = decision(kind=answered(choice(OLD_OPTIONS), [0.1, 0.6, 0.2, 0.1], "blue"))
    reader = LogReader(write_log(tmp_path, [made], [outcome(made, "kind", label="large")]))
    for declared, labels in (([], []), (["Large"], ["large"])):
        cases = reader.join(OutcomeCounts(), reader.find_new_options(lambda _, names=declared: names), True)
        assert [case.record().questions["kind"].label for case in cases] == labels


def test_a_rollback_lists_the_names_that_come_back(versions, capsys):
    point(versions[0], "staging")
    point(versions[2], "staging")
    assert command(capsys, "models", "rollback", "changing@staging")["notes"] == [
        "The answers to 'kind' change: 'round' becomes 'red'; 'square' becomes 'blue' or 'green'; "
        "'large' is gone."
    ]


def test_a_renamed_option_keeps_its_learned_weights(versions):
    model = fetch_model(versions[0])
    network = model.load()
    before = network.head.table.weight[list(network.renderer.table.rows(OLD.question))]
    network.use_spec(model.manifest.spec.model_copy(update={"questions": [NEW]}))
    after = network.head.table.weight[list(network.renderer.table.rows(NEW.question))]
    assert after[:3].equal(before[[OLD_OPTIONS.index(name) for name in ("small", "red", "green")]])
    assert before.any(1).all() and not after[3].any()


def test_a_logged_case_is_put_in_later_names_unless_a_merge_hides_what_it_said():
    decisions = [decision(kind=answered(choice(OLD_OPTIONS), [0.1, 0.6, 0.2, 0.1], "blue")) for _ in range(2)]
    said = [outcome(decisions[0], "kind", label="green"), outcome(decisions[1], "kind", was_right=False)]
    labelled, wrong = (rename_case(case, Taxonomy([NEW])) for case in match(decisions, said)[0])
    answer = labelled.decision.answers["kind"]
    chances = dict(zip(answer.question.outcomes, answer.probabilities, strict=True))
    assert chances == pytest.approx({"round": 0.1, "square": 0.8, "small": 0.1, "large": 0})
    assert labelled.known["kind"].confirms(answer)
    assert not wrong.known


def test_a_third_generation_renames_the_log_the_costs_and_the_earlier_names(versions, tmp_path):
    labels = ["red", "square", "large", "blue"] * 3
    old = answered(choice(OLD_OPTIONS), [0.1, 0.6, 0.2, 0.1], "blue")
    decisions = [decision(state, model=versions[0], kind=old) for state in STATES[: len(labels)]]
    outcomes = [outcome(of, "kind", label=label) for of, label in zip(decisions, labels, strict=True)]
    write_log(tmp_path / "log", decisions, outcomes)
    sources = [{"decisions": str(tmp_path / "log")}]
    again = {"kind": {"round": "shape", "small": "medium"}}
    recipe = Recipe(name="changing", start_from=versions[2], sources=sources, label_map=again)
    parent = fetch_model(versions[2])
    change = TaxonomyChange(recipe, parent)

    (folder := tmp_path / "data/train").mkdir(parents=True)
    table = pyarrow.Table.from_pylist(kept_entries(change.recipe), STORED)
    pyarrow.parquet.write_table(table, folder / "part.parquet")
    manifest = DatasetManifest(fingerprint="0" * 16, counts=dict.fromkeys(SPLITS, 0) | {"train": len(table)})
    (folder.parent / "dataset.json").write_text(manifest.model_dump_json())
    taxonomy = change.settle(setup.trained_questions(recipe, Dataset.at(folder.parent)))
    dataset = Dataset(rename_dataset(Location.at(folder.parent), taxonomy, recipe.name))
    renamed = [record.questions["kind"].label for _, record in dataset.records("train")]
    assert renamed == ["shape", "square", "large", "square"] * 3
    assert rename_dataset(dataset.location, taxonomy, recipe.name) == dataset.location

    questions = note_renames(setup.trained_questions(recipe, dataset), taxonomy)
    (known,) = setup.with_inherited(questions, parent)
    assert known.question.outcomes == ["medium", "shape", "square", "large"]
    assert known.rename([*OLD_OPTIONS, "round"]) == ["shape", "square", "square", "medium", "shape"]
    (policy,) = setup.inherited_costs(recipe, questions, rename_policies(parent, Taxonomy(questions)))
    assert (policy.question, policy.costs.matrix) == (known.question, {"call": {"medium": 0.1}})
