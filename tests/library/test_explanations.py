"""Explanations name parts of the caller's own state, at a bounded cost, for every kind of model."""

import json
import math
import random
import re
import tarfile
from functools import reduce
from operator import getitem
from types import SimpleNamespace

import pandas
import pytest

from answers import evaluated, write_records
from archives import ARCHIVES
from branchwise import Decider, InputError, Request
from branchwise.contract.answers import find_top, get_probabilities
from branchwise.contract.json import as_text
from branchwise.decision import explain
from branchwise.decision.explain import MAX_SPANS, SpanSearch
from branchwise.decision.parts import Parts
from tiny import numbers
from toy_task import QUESTIONS

FILLER = "The gate stands near the old shed today."
MAX_VARIANTS = 140


def make_spec(columns=(), redact=None):
    return SimpleNamespace(columns=columns, redact=redact or {}, unwrap=lambda state: state)


def search(state, weigh, columns=(), redact=None, escalation=None, **answer):
    """Explains a Noul whose log-odds are `weigh(state)`. Returns its answer, and the variants."""

    def respond(state):
        return {"answers": {"q": {"noul": 1 / (1 + math.exp(-weigh(state)))}}}

    response = respond(state)
    response["answers"]["q"] |= answer
    found = SpanSearch(
        state,
        response,
        SimpleNamespace(spec=make_spec(columns, redact), escalation=escalation),
    )
    tried = []
    while batches := found.list_batches():
        for batch in batches:
            tried += batch.states
            found.note(batch, list(map(respond, batch.states)))
    return found.add_to(response)["answers"]["q"], tried


def has(word):
    return lambda state: 4 if word in as_text(state) else -4


def assert_quoted(spans, state):
    for span in spans:
        value = reduce(getitem, span.get("path", ()), state)
        assert span["text"] == (value[span["start"] : span["end"]] if "start" in span else as_text(value))
        assert span["effect"] > 0
    assert len(spans) <= MAX_SPANS
    assert [span["effect"] for span in spans] == sorted((span["effect"] for span in spans), reverse=True)


@pytest.mark.parametrize("seed", range(40))
def test_the_deciding_word_is_found_in_any_state_at_a_bounded_cost(seed):
    rng = random.Random(seed)
    sentences = [rng.choice([FILLER, "😀 ok\n", "no stop here"]) for _ in range(rng.choice([0, 2, 30, 900]))]
    sentences.insert(rng.randint(0, len(sentences)), "My lawyer will call.")
    text = " ".join(sentences)
    state = rng.choice([text, {"id": 7, "none": None, "mail": {"body": text}}, sentences])
    answer, tried = search(state, has("lawyer"))
    assert_quoted(answer["x_explanation"], state)
    (span,) = answer["x_explanation"]
    assert "lawyer" in span["text"] and len(span["text"]) < 40
    assert span["effect"] == pytest.approx(math.tanh(2))
    assert len(tried) <= MAX_VARIANTS
    if len(sentences) > 30:
        assert sum(len(as_text(one)) for one in tried) < 16 * len(as_text(state))


def test_neighbouring_words_are_one_span_and_the_stronger_is_first():
    def weigh(state):
        return sum(weight for word, weight in {"lost": 2, "card": 2, "today": 1.5}.items() if word in state)

    answer, _ = search("today I  lost card again", weigh)
    assert [span["text"] for span in answer["x_explanation"]] == ["lost card", "today"]


@pytest.mark.parametrize("fillers", [0, 5])
def test_a_sentence_is_named_if_no_word_of_it_decides(fillers):
    words = ["sue", "court", "judge"]
    state = f"{FILLER * fillers} I will sue before a court with a judge. {FILLER}"
    answer, _ = search(state, lambda state: 4 if any(word in state for word in words) else -4)
    assert [span["text"] for span in answer["x_explanation"]] == ["I will sue before a court with a judge."]


def test_sentences_that_repeat_each_other_are_named_together():
    state = " ".join([FILLER] * 9 + ["A lawyer wrote."] + [FILLER] * 9 + ["That lawyer rang."])
    answer, _ = search(state, has("lawyer"))
    assert [span["text"] for span in answer["x_explanation"]] == ["A lawyer wrote.", "That lawyer rang."]
    assert all(span["together"] for span in answer["x_explanation"])


def test_words_that_repeat_each_other_under_a_capped_probability_are_named_without_fillers():
    def weigh(state):
        """The fillers rank first, though only by a hair."""
        words = state.split()
        has_any = {"parcel", "courier", "delivery"} & set(words)
        return (5 if has_any else -2) + 1e-6 * len({"My", "the"} & set(words)) + 1e-7 * len(has_any)

    answer, tried = search("My parcel is with the courier for delivery today", weigh)
    assert [span["text"] for span in answer["x_explanation"]] == ["parcel", "courier", "delivery"]
    assert all(span["together"] and span["effect"] > 0.8 for span in answer["x_explanation"])
    assert len(tried) <= MAX_VARIANTS


def test_a_passage_is_read_beside_its_query():
    state = {"query": "lawyer", "passage": " ".join([FILLER] * 20 + ["A solicitor wrote."] + [FILLER] * 9)}
    answer, _ = search(state, lambda state: min(has("lawyer")(state), has("solicitor")(state)))
    assert {span["text"] for span in answer["x_explanation"]} == {"lawyer", "A solicitor wrote."}


def test_a_column_is_named_whole_and_a_script_without_spaces_in_pieces():
    state = {"town": "New York", "age": 7, "note": "我的银行卡丢了"}
    answer, _ = search(state, lambda own: 3 * ("town" in own) + 2 * ("age" in own), columns={"town"})
    assert [(span["path"], span["text"], "start" in span) for span in answer["x_explanation"]] == [
        (["town"], "New York", False),
        (["age"], "7", False),
    ]
    assert search(state, has("银行"))[0]["x_explanation"][0]["text"] == "银行"


@pytest.mark.parametrize("state", ["", " ", {}, [], {"a": None}, FILLER, FILLER * 30])
def test_nothing_is_named_where_nothing_decided(state):
    assert search(state, lambda _: -3)[0]["x_explanation"] == []


def test_a_variant_keeps_the_states_shape_and_lines():
    parts = Parts({"a": "one two\nthree", "b": None, "c": [[], "four", 5]}, make_spec())
    assert parts.keep([range(5)]) == {"a": "one two\nthree", "b": None, "c": [[], "four", 5]}
    assert parts.keep([range(1), range(2, 3)]) == {"a": "one\nthree", "b": None, "c": [[]]}


def test_what_is_redacted_is_left_out_whole_or_not_at_all():
    card = "4111 1111 1111 1111"
    answer, tried = search(f"pay with no.{card} now", has("4111"), redact={"card": r"(\d{4} ?){3}\d{4}"})
    assert [span["text"] for span in answer["x_explanation"]] == [f"no.{card}"]
    assert all(card in state or "1111" not in state for state in tried)


def test_no_variant_goes_to_another_endpoint():
    remote = SimpleNamespace(endpoint="a URL")
    answer, tried = search("a lawyer", has("lawyer"), escalation=remote, x_escalated="unsure")
    assert not tried and "x_explanation" not in answer
    assert [warning["type"] for warning in answer["x_warnings"]] == ["not_explained"]


def open_archive(archive, model, folder, monkeypatch):
    with tarfile.open(ARCHIVES / f"{archive}.tar.xz") as file:
        file.extractall(folder, filter="data")
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(folder / "home"))
    requests = json.loads((folder / "expected.json").read_text())["requests"]
    return Decider.load(folder / model, precision="fp32"), requests


@pytest.mark.parametrize(
    ("archive", "model"),
    [
        ("blended-2", "blended"),
        ("encoder-1", "joint"),
        ("foreign-1", "chat"),
        ("foreign-1", "kev"),
        ("foreign-1", "laya"),
        ("optimised-1", "causal"),
        ("pair-2", "pair"),
        ("worded-2", "worded"),
    ],
)
def test_each_family_states_true_effects_whatever_the_siblings(archive, model, tmp_path, monkeypatch):
    decider, requests = open_archive(archive, model, tmp_path, monkeypatch)
    monkeypatch.setattr(explain, "MIN_FALL", 1e-4)  # some have random weights, which the state hardly moves
    state = "the large blue round box"
    request = {"state": state, "questions": requests[0]["questions"]}
    plain, explained = decider.decide_many([request, request | {"x_explain": True}])
    effects = []
    for name, answer in explained["answers"].items():
        alone = {"state": state, "questions": {name: request["questions"][name]}}
        (own,) = decider.decide(Request(**alone, x_explain=True)).answers.values()
        spans = answer.pop("x_explanation")
        assert [span.text for span in own.x_explanation] == [span["text"] for span in spans]
        assert_quoted(spans, state)
        top, p = find_top(answer)
        for span in spans:
            rest = state
            for gone in spans if span.get("together") else [span]:
                rest = rest.replace(gone["text"], "")
            (without,) = decider.decide(alone | {"state": " ".join(rest.split())})["answers"].values()
            effects.append((span["effect"], p - get_probabilities(without)[top]))
        assert numbers(answer) == pytest.approx(numbers(plain["answers"][name]), abs=1e-5)
    assert effects and all(stated == pytest.approx(true, abs=1e-5) for stated, true in effects)


def test_a_trained_model_names_the_word_of_each_question_within_the_limits(tmp_path, monkeypatch):
    decider, _ = open_archive("worded-2", "worded", tmp_path, monkeypatch)
    request = {"state": "the box is large and it is blue of a round shape", "x_ask": "all", "x_explain": True}
    named = {id: one["x_explanation"][0]["text"] for id, one in decider.decide(request)["answers"].items()}
    assert named == {"colour": "blue", "size": "large", "round": "round"}
    with pytest.raises(InputError, match="120,000 characters, and the limit is 100,000"):
        decider.decide(request | {"state": "box " * 10_000})
    many = {str(number): {"type": "noul", "instructions": "red"} for number in range(65)}
    with pytest.raises(InputError, match="65 explanations, and the limit is 64"):
        decider.decide({"state": "a box", "questions": many, "x_explain": True})
    with pytest.raises(InputError, match="x_explain"):
        decider.decide(request | {"x_explain": "yes"})


def test_the_report_marks_what_misled_its_worst_errors(tmp_path, monkeypatch):
    open_archive("worded-2", "worded", tmp_path, monkeypatch)
    records = [
        {
            "state": f"what a {size} {colour} box",
            "questions": {"colour": QUESTIONS["colour"] | {"label": "red"}},
        }
        for size in ("small", "large")
        for colour in ("red", "blue")
    ]
    evaluated(tmp_path / "worded", write_records(tmp_path / "records.jsonl", records), tmp_path / "report")
    assert re.findall("<mark[^>]*>(.*?)</mark>", (tmp_path / "report/report.html").read_text()) == ["blue"]


def test_a_data_frame_that_asks_why_is_refused_and_not_answered_without(tmp_path, monkeypatch):
    decider, _ = open_archive("worded-2", "worded", tmp_path, monkeypatch)
    with pytest.raises(InputError, match="holds no explanations"):
        decider.decide_many(pandas.DataFrame({"text": ["a red box"], "x_explain": [True]}))
