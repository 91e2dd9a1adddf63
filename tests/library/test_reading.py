"""A model reads a request as it read its training records: redacted, and with keys in one order."""

import json
import random

import pandas
import pytest

from answers import save_checkpoint, save_encoder_checkpoint, write_records
from branchwise import Decider
from branchwise.contract.costs import ActionPolicy
from branchwise.contract.json import find_common_keys
from branchwise.contract.redaction import Redactor
from branchwise.contract.trained import TrainedQuestion
from branchwise.formats.manifest import Manifest
from branchwise.lifecycle.escalate import set_escalation
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.records import load_records
from branchwise.loading.resolve import fetch_model
from branchwise_pipelines.recipe.model import describe_model
from branchwise_pipelines.recipe.schema import Recipe
from published import save_chat_model
from tiny import WORDS, numbers
from toy_task import QUESTIONS, boxes

PATTERNS = {"EMAIL": r"\S+@\S+", "N": r"\d+"}
SENT, READ = "ann@example.com has 12 red boxes", "[EMAIL] has [N] red boxes"


def with_spec(folder, policies=(), **changes):
    manifest = Manifest.read(folder)
    manifest.spec = manifest.spec.model_copy(update=changes)
    manifest.policies = list(policies)
    manifest.write(folder)
    return folder


@pytest.fixture
def encoder(backbone_of, tmp_path):
    return save_encoder_checkpoint(tmp_path / "encoder", backbone_of("bert"), "apart")


def ask(model, *states, questions=QUESTIONS):
    decider = Decider.load(model)
    return [decider.decide({"state": state, "questions": questions})["answers"] for state in states]


def chances(answers):
    return [number for answer in answers.values() for number in numbers(answer)]


def shuffled(value, rng):
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffled(item, rng) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("kind", ["apart", "joint", "causal", "chat"])
def test_the_order_of_keys_moves_no_answer_and_a_model_with_no_order_reads_the_callers(
    kind, backbone, backbone_of, tmp_path
):
    if kind == "chat":
        model = f"chat:{save_chat_model(tmp_path / 'chat')}"
    elif kind == "causal":
        model = save_checkpoint(tmp_path / "model", backbone)
    else:
        model = save_encoder_checkpoint(tmp_path / "model", backbone_of("bert"), kind)
    rng = random.Random(0)
    inner = {word: rng.choice(WORDS) for word in WORDS[:4]}
    state = {"size": "large", "box": inner, "notes": [inner, "red"], "age": 3}
    states = [state, *(shuffled(state, rng) for _ in range(6))]
    if kind != "chat":
        as_sent = ask(model, *states)
        assert len({str(answers) for answers in as_sent}) > 1
        with_spec(model, key_order=find_common_keys([state, state]))
        assert chances(ask(model, states[3])[0]) == pytest.approx(chances(as_sent[0]), abs=1e-5)
    first, *others = ask(model, *states)
    assert all(chances(answers) == pytest.approx(chances(first), abs=1e-5) for answers in others)


def test_a_key_that_is_a_users_data_is_not_kept():
    states = [{"subject": "a", "seen": {f"user{number}@example.com": 1}} for number in range(30)]
    assert find_common_keys([*states, "a text"]) == ["subject", "seen"]


def test_requests_frames_and_records_are_redacted_alike(encoder, tmp_path):
    raw, expected = ask(encoder, SENT, READ)
    assert raw != expected
    with_spec(encoder, redact=PATTERNS)
    assert ask(encoder, SENT) == [expected]
    frame = Decider.load(encoder).decide_many(pandas.DataFrame({"state": [SENT, READ]}))
    assert [chances(json.loads(row)) for row in frame.answers] == [
        pytest.approx(chances(expected), abs=1e-5)
    ] * 2
    labelled = {"colour": QUESTIONS["colour"] | {"label": "red"}}
    data = write_records(tmp_path / "a.jsonl", [{"state": s, "questions": labelled} for s in (SENT, READ)])
    first, second = LocalPredictor().predict(fetch_model(encoder), load_records(data, "test"))
    assert first.logits.tolist() == pytest.approx(second.logits.tolist(), abs=1e-5)


def test_a_redacted_option_keeps_its_weights_and_costs_under_the_callers_name(backbone, tmp_path):
    def menu(*names):
        return {"type": "choice", "instructions": "which box", "criteria": dict.fromkeys(names)}

    model = save_checkpoint(tmp_path, backbone)
    trained = menu("red", "[EMAIL]")
    costs = {"matrix": {"[EMAIL]": {"red": 0, "[EMAIL]": 0}, "red": {"red": 1, "[EMAIL]": 1}}}
    policy = ActionPolicy(name="to", question=trained, costs=costs)
    with_spec(
        model,
        [policy],
        redact=PATTERNS,
        canonical_order=True,
        questions=[TrainedQuestion.build("to", trained)],
    )
    questions = {"own": trained, "sent": menu("bo@example.com", "red"), "two": menu("a@b", "c@d", "red")}
    (answers,) = ask(model, "a box", questions=questions)
    assert answers["sent"]["probabilities"]["bo@example.com"] == pytest.approx(
        answers["own"]["probabilities"]["[EMAIL]"]
    )
    assert (answers["sent"]["x_action"], "x_warnings" in answers["sent"]) == ("bo@example.com", False)
    assert list(answers["two"]["probabilities"]) == ["a@b", "c@d", "red"] and answers["two"]["x_warnings"]


def test_the_larger_model_gets_the_redacted_state(encoder, backbone, tmp_path):
    larger = save_checkpoint(tmp_path / "larger", backbone)
    labelled = {"colour": QUESTIONS["colour"] | {"label": "red"}}
    data = write_records(tmp_path / "a.jsonl", [{"state": s, "questions": labelled} for s in boxes(40)])
    set_escalation(str(with_spec(encoder, redact=PATTERNS)), data, str(larger), 1.0, None, is_dry_run=False)
    assert chances(ask(encoder, SENT)[0]) == pytest.approx(chances(ask(larger, READ)[0]), abs=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_redacting_twice_changes_nothing(seed):
    rng = random.Random(seed)
    redactor = Redactor({**PATTERNS, "CODE": "[A-Z]{3,}"})

    def text():
        return " ".join(rng.choices(["a@b", "12", "7", "ABCD", "box", "(2)"], k=rng.randint(1, 2)))

    once = redactor.content({text(): [text(), rng.randint(0, 9)] for _ in range(12)})
    assert redactor.content(once) == once


def test_patterns_are_inherited_unless_the_recipe_gives_its_own(encoder):
    def patterns(**keys):
        recipe = Recipe(name="a", start_from=str(encoder), sources=[{"files": "a.jsonl"}], **keys)
        spec, _ = describe_model(recipe)
        assert recipe.for_model(spec).redact == spec.redact
        return spec.redact

    (encoder / "recipe.json").write_text(
        '{"redact": {"N": "[0-9]+"}}'
    )  # as a model that only `score` redacts
    assert ask(encoder, "12 boxes") != ask(encoder, "[N] boxes")
    assert (patterns(), patterns(redact={}), patterns(redact=PATTERNS)) == ({"N": "[0-9]+"}, {}, PATTERNS)
