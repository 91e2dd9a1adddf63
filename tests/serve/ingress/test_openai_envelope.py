"""What OpenAI's envelope becomes. The `openai` package calls a real endpoint in test_endpoint.py."""

import json

import pytest

from branchwise_serve.ingress.body import parse
from branchwise_serve.ingress.openai_envelope import DecisionRequest, error_response
from branchwise_serve.ingress.refusal import Refusal
from written import response

PREDICATE = {"type": "predicate", "instructions": "Is it?"}
IMAGE = {"type": "input_image", "image_url": "data:,"}
CALL = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}


def envelope(input="a text", questions=(PREDICATE,)):
    body = json.dumps({"model": "m", "input": input, "questions": questions, "prompt_cache_key": "k"})
    return parse(body.encode(), kind=DecisionRequest)[0]


def text(words, kind="input_text"):
    return {"type": kind, "text": words}


def choice(*values):
    return {"type": "choice", "instructions": "Which?", "choices": [{"value": value} for value in values]}


@pytest.mark.parametrize(
    ("input", "state"),
    [
        ([{"role": "user", "content": "a"}], "a"),
        ([{"role": "user", "content": [text("a"), text("b")]}], "a\nb"),
        ([{"role": "user", "content": [{"type": "input_json", "data": {"a": 1}}]}], {"a": 1}),
        ([{"role": "user", "content": [text("a"), {"type": "input_json", "data": [{}]}]}], ["a", [{}]]),
        ([{"role": "system", "content": "a"}], [{"role": "system", "content": "a"}]),
        (
            [
                {
                    "role": "assistant",
                    "content": [text("a", "output_text"), {"type": "refusal", "refusal": "b"}],
                },
                CALL,
                {"type": "function_call_output", "call_id": "1", "output": [text("c")]},
            ],
            [
                {"role": "assistant", "content": "a\nb"},
                CALL,
                {"type": "function_call_output", "call_id": "1", "output": "c"},
            ],
        ),
    ],
)
def test_the_input_becomes_a_state_and_none_of_it_is_lost(input, state):
    assert envelope(input).request.state == state


def test_a_name_is_the_id_unless_it_is_ambiguous():
    names = ["team", "twice", "twice", None, "0", ""]
    asked = envelope(questions=[PREDICATE | {"name": name} for name in names])
    assert list(asked.request.questions) == ["team", "1", "2", "3", "4", "5"]


@pytest.mark.parametrize("values", [(True, False), ("true", True, '"true"'), ("b", "a")])
def test_each_value_comes_back_as_it_was_sent(values):
    asked = envelope(questions=[choice(*values)])
    chances = [0.1, 0.9] if len(values) == 2 else [0.1, 0.7, 0.2]
    (reply,) = json.loads(asked.reply(response(asked.request.questions, chances)))["answers"]
    assert (reply["choice"], reply["name"]) == (values[1], None)
    assert [tuple(each.values()) for each in reply["probabilities"]] == list(
        zip(values, chances, strict=True)
    )


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": [{"role": "user", "content": [IMAGE]}]}, None, "images are unsupported"),
        ({"questions": [PREDICATE | {"instructions": [IMAGE]}]}, None, "images are unsupported"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_text"}]}]},
            "input[0].content[0].text",
            "required",
        ),
        ({"input": 3}, "input", "string"),
        ({"input": "\ud800"}, None, "surrogate"),
        ({"questions": {"a": PREDICATE}}, "questions", "list"),
        ({"questions": [PREDICATE] * 401}, "questions", "must have at most 400 items, not 401"),
        (
            {"questions": [PREDICATE | {"instructions": []}]},
            "questions[0].instructions",
            "needs instructions",
        ),
        ({"questions": [PREDICATE, choice("a", "a")]}, "questions[1].choices", "unique"),
        ({"questions": [choice("a", 1)]}, "questions[0].choices[1].value", "a string or a boolean"),
    ],
)
def test_a_fault_is_named_as_openai_names_one(fields, param, words):
    with pytest.raises(Refusal) as refused:
        envelope(**fields)
    response = error_response(refused.value)
    error = json.loads(response.body)["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert words in error["message"]
