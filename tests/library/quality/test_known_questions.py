"""A model knows its questions: their layouts and costs outlast changes to a menu, and it says when not."""

import json
import random

import pytest

from answers import save_checkpoint
from branchwise import Decider, InputError, Request
from branchwise.contract.costs import ActionPolicy
from branchwise.contract.trained import TrainedQuestion, collect_questions, pair_options
from branchwise.formats.manifest import Manifest
from branchwise.lifecycle.policy import load_policy
from branchwise.lifecycle.promote import Gate
from branchwise.loading.resolve import fetch_model
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import VALIDATION, Registry
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.train.driver.setup import inherited_costs, with_inherited
from tiny import numbers

OPTIONS = ["card_lost", "refund", "late", "login", "other"]


def menu(options=OPTIONS, instructions="What is the intent?"):
    return {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(options)}


SIDE = menu(["left", "right"], "Which side?")
URGENT = {"type": "noul", "instructions": "Is it urgent?", "criteria": None}
TRAINED = {"intent": menu(), "side": SIDE, "urgent": URGENT}
COSTS = {"error": 5, "review": 100}


def checkpoint(folder, backbone, questions=TRAINED, costs=COSTS, name="tiny"):
    """Its menus go first from 4 options."""
    manifest = Manifest.read(save_checkpoint(folder, backbone, name))
    if questions is not None:
        manifest.spec.questions = [TrainedQuestion.build(*pair) for pair in questions.items()]
    manifest.policies = [ActionPolicy(name="intent", question=menu(), costs=costs)] if costs else []
    manifest.write(folder)
    return folder


@pytest.fixture(scope="module")
def folder(backbone, tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("model"), backbone)


@pytest.fixture(scope="module")
def decider(folder):
    return Decider.load(folder)


def ask(decider, question):
    return decider.decide({"state": "a box", "questions": {"q": question}})["answers"]["q"]


def warnings(answer):
    return [warning["type"] for warning in answer.get("x_warnings", [])]


def typed(question):
    return Request(state="", questions={"q": question}).questions["q"]


def test_any_subset_in_any_order_keeps_the_layout_and_the_costs(folder, decider):
    rng, spec = random.Random(0), fetch_model(folder).manifest.spec
    for _ in range(30):
        question = menu(rng.sample(OPTIONS, rng.randint(1, 5)))
        answer = ask(decider, question)
        assert spec.is_schema_first(typed(question))
        assert (answer["x_action"], warnings(answer)) == (answer["choice"], [])


@pytest.mark.parametrize(
    ("question", "is_first"),
    [
        (menu(OPTIONS[:2], "In other words?"), True),
        (menu(["a", "b"]), True),
        (menu(["left", "right", "up", "down"], "Which side?"), False),
        (menu("ab", "Something new?"), False),
        (menu("abcd", "Something new?"), True),
    ],
)
def test_a_variant_takes_its_trained_questions_layout_and_any_other_goes_by_its_count(
    folder, question, is_first
):
    assert fetch_model(folder).manifest.spec.is_schema_first(typed(question)) == is_first


def test_a_model_that_trained_in_one_layout_keeps_to_it(backbone, tmp_path):
    spec = fetch_model(checkpoint(tmp_path, backbone, {"intent": menu(), "urgent": URGENT})).manifest.spec
    assert spec.is_schema_first(typed(menu("ab", "Something new?")))


@pytest.mark.parametrize("known_from", ["its recipe", "its validation records"])
def test_a_version_whose_manifest_lists_no_questions_answers_a_subset_as_one_that_does(
    backbone, tmp_path, decider, known_from
):
    manifest = Manifest.read(old := checkpoint(tmp_path, backbone, questions=None, name="older"))
    assert numbers(ask(Decider.load(old), subset := menu(OPTIONS[:3]))) != pytest.approx(
        numbers(ask(decider, subset)), abs=1e-3
    )
    manifest.lineage.dataset = "0123"
    manifest.write(old)
    questions = {"intent": menu() | {"label": "late"}}
    source = {"files": "a.csv"} | (
        {"state": "text", "questions": questions} if known_from == "its recipe" else {}
    )
    (old / "recipe.json").write_text(Recipe(name="older", sources=[source]).model_dump_json())
    version = import_version(Registry(), old)
    Registry().get_run(version).log_text(json.dumps({"state": "a", "questions": questions}), VALIDATION)
    older = Decider.load(old if known_from == "its recipe" else version.uri)
    assert numbers(ask(older, subset)) == pytest.approx(numbers(ask(decider, subset)), abs=1e-5)
    assert list(older.questions) == ["intent"]


@pytest.mark.parametrize(
    ("question", "action", "expected"),
    [
        (menu(["Card Lost", "REFUND."], " what is  the intent"), "top", []),
        (menu([*OPTIONS, "new"]), "top", ["untrained_option"]),
        (menu() | {"criteria": {"refund": "Money back", "late": None}}, "top", ["untrained_option"]),
        (menu(OPTIONS, "What do they want?"), "review", ["untrained_question", "costs_lost"]),
        (menu(["a", "b"]), "review", ["untrained_question", "costs_lost"]),
        (URGENT | {"instructions": "Is it late?"}, "review", ["untrained_question", "costs_lost"]),
        (URGENT, None, []),
    ],
)
def test_an_answer_has_its_action_or_says_why_not(decider, question, action, expected):
    answer = ask(decider, question)
    assert (answer.get("x_action"), warnings(answer)) == (
        answer["choice"] if action == "top" else action,
        expected,
    )


def test_another_spelling_gets_the_same_probabilities_under_the_callers_names(decider):
    shouted = menu(
        [name.replace("_", " ").upper() for name in OPTIONS[:2]] + OPTIONS[2:], "WHAT IS THE INTENT"
    )
    answer = ask(decider, shouted)
    assert list(answer["probabilities"]) == list(shouted["criteria"])
    assert numbers(answer) == pytest.approx(numbers(ask(decider, menu())), abs=1e-5)
    quiet = ask(decider, URGENT | {"instructions": "is it urgent"})
    assert quiet["noul"] == pytest.approx(ask(decider, URGENT)["noul"], abs=1e-5)


def test_a_matrix_follows_its_options_and_an_option_that_it_does_not_price_goes_to_review(backbone, tmp_path):
    matrix = {"pay": dict.fromkeys(OPTIONS, 9) | {"refund": 0}, "ask": dict.fromkeys(OPTIONS, 1)}
    decider = Decider.load(checkpoint(tmp_path, backbone, costs={"matrix": matrix}))
    assert [ask(decider, menu([option]))["x_action"] for option in ("Refund", "late")] == ["pay", "ask"]
    widened = ask(decider, menu([*OPTIONS, "new"]))
    assert (widened["x_action"], warnings(widened)) == ("review", ["untrained_option", "costs_lost"])


def test_an_untrained_backbone_says_so_and_has_no_action(backbone):
    answer = ask(Decider.load(f"base:{backbone}"), URGENT)
    assert warnings(answer) == ["untrained_question"] and "x_action" not in answer


def test_punctuation_that_tells_options_apart_is_kept():
    assert pair_options(["C", "C#", "1.5", "-1", "a_b"], ["C#", "15", "1", "A B"]) == {0: 1, 3: 4}


def test_its_questions_are_listed_and_asked_by_id(decider):
    assert decider.questions == TRAINED | {"intent": menu() | {"costs": COSTS}}
    expand = decider.decide({"state": "a box", "questions": decider.questions})
    assert decider.decide({"state": "a box", "x_ask": "all"}) == expand
    assert list(decider.decide(Request(state="a box", x_ask=["urgent"])).answers) == ["urgent"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"x_ask": ["urgnt"]}, "Did you mean 'urgent'"),
        ({"x_ask": []}, "x_ask: give a list"),
        ({"x_ask": "all", "questions": TRAINED}, "not both"),
        ({}, "questions: Field required"),
        ({"questions": {"q": menu() | {"criteria": OPTIONS}}}, "Map each option"),
    ],
)
def test_a_faulty_way_to_ask_is_named(decider, more, message):
    with pytest.raises(InputError, match=message):
        decider.decide({"state": "a box"} | more)


def test_questions_that_differ_in_each_record_are_known_by_their_kind_and_never_listed():
    records = [
        {"questions": {"own": URGENT | {"instructions": f"Is {n} private?"}, "intent": menu()}}
        for n in range(50)
    ]
    own, intent = collect_questions(records)
    assert (own.varies, intent.varies) == (["instructions"], []) and "private" not in own.model_dump_json()


@pytest.mark.parametrize(
    "changed", [menu([*OPTIONS, "new"]), menu(OPTIONS[:2]), menu(OPTIONS, "Which is it?")]
)
def test_a_model_that_starts_from_another_keeps_its_layout_and_costs_on_a_changed_question(
    folder, backbone, tmp_path, changed
):
    parent, questions = fetch_model(folder), [TrainedQuestion.build("intent", changed)]
    manifest = Manifest.read(save_checkpoint(tmp_path, backbone))
    manifest.spec.questions = with_inherited(questions, parent)
    manifest.policies = inherited_costs(Recipe(name="t", sources=[{"files": "a"}]), questions, parent)
    manifest.write(tmp_path)
    child = Decider.load(tmp_path)
    assert child.questions["intent"] == changed | {"costs": COSTS} and child.questions["side"] == SIDE
    assert manifest.spec.is_schema_first(typed(changed))
    assert all(
        not warnings(answer := ask(child, q)) and answer["x_action"] != "review" for q in (changed, menu())
    )


def test_the_gate_refuses_to_lose_a_champions_costs(backbone, tmp_path):
    uris = [
        import_version(Registry(), checkpoint(tmp_path / str(n), backbone, costs=costs, name="costly")).uri
        for n, costs in enumerate([COSTS, None, {"error": 2}])
    ]
    Gate(policy := load_policy(), force=True, reason="the first").promote(uris[0])
    for uri, keeps in zip(uris[1:], (False, True), strict=True):
        rules = {
            rule["name"]: rule["passed"]
            for rule in Gate(policy).promote(uri, is_dry_run=True).dump()["rules"]
        }
        assert rules["keeps_costs"] == keeps
