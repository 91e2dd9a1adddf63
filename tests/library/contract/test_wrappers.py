"""A trained model answers a client's wrapped question or state as it does the plain one."""

import json
import shutil

import pytest

from answers import save_encoder_checkpoint
from branchwise import Decider, Request
from branchwise.contract.trained import TrainedQuestion, nearest
from branchwise.contract.wrappers import unwrap_state
from branchwise.decision import explain
from branchwise.formats.decision_log import new_request_id
from branchwise.formats.manifest import Manifest
from branchwise.loading.resolve import fetch_model
from branchwise.model.spec import ModelSpec
from branchwise_serve.ingress.log_entries import LogLineMaker

TEXT = "a large red box"


def like_dspy(**inputs):
    return {"instructions": "Sort the box.", "input_fields": "1. `text` (str):", "inputs": inputs}


def like_pydantic_ai(question, **more):
    return {"field": "shape", "question": question, **more}


@pytest.fixture(scope="module")
def folder(backbone_of, tmp_path_factory):
    folder = save_encoder_checkpoint(tmp_path_factory.mktemp("wrapped"), backbone_of("bert"), "joint")
    manifest = Manifest.read(folder)
    manifest.spec.key_order = []  # as training on plain texts leaves it
    manifest.write(folder)
    return folder


def test_wrappers_change_no_answer_and_the_log_holds_what_was_read(folder):
    decider = Decider.load(folder)
    wrapped = {
        name: question | {"instructions": like_pydantic_ai(question["instructions"], goal="Sort boxes.")}
        for name, question in decider.questions.items()
    }
    plain = decider.decide(TEXT)
    assert decider.decide({"state": TEXT, "questions": wrapped}) == plain
    request = {"state": like_dspy(text=TEXT), "questions": decider.questions}
    assert decider.decide(request) == plain
    line = LogLineMaker(fetch_model(folder), ()).make_line(new_request_id(), Request(**request), plain, {})
    assert json.loads(line)["state"] == TEXT


@pytest.mark.parametrize(
    ("trained", "asked", "is_same"),
    [
        ("Is it round?", like_pydantic_ai("is it round", background="Be fair."), True),
        (like_pydantic_ai("Is it round?"), "Is it round?", True),
        ("Is it round?", like_pydantic_ai("Is it red?"), False),
        ("Is it round?", like_pydantic_ai("Is it round?", option="its lid"), False),
        ("Is it round?", like_pydantic_ai("Is it round?", premise="It is a ball."), False),
        (like_pydantic_ai("Is it so?"), like_pydantic_ai("Is it so?", field="colour"), False),
    ],
)
def test_only_a_wrapper_that_asks_the_trained_question_counts_as_it(trained, asked, is_same):
    known, other = (TrainedQuestion.build("q", {"type": "noul", "instructions": i}) for i in (trained, asked))
    match = nearest([known], other.question)
    assert bool(match and match.is_same_question) == is_same


def test_a_state_is_unwrapped_to_the_form_that_the_model_trained_on():
    assert unwrap_state(like_dspy(text=TEXT) | {"demos": [{"text": "a box"}]}, []) == TEXT
    assert unwrap_state(like_dspy(text=TEXT), ["text"]) == {"text": TEXT}
    assert unwrap_state(like_dspy(text=TEXT, age=3), ["text", "age"]) == {"text": TEXT, "age": 3}
    assert unwrap_state(like_dspy(age=3), []) == {"age": 3}
    for state in (like_dspy(), like_dspy(text=TEXT) | {"inputs": TEXT}, like_dspy(text=TEXT) | {"id": 1}):
        assert unwrap_state(state, []) == state


def test_other_models_read_the_whole_state(folder):
    state = like_dspy(text=TEXT)
    for change in (
        {"key_order": ["instructions", "input_fields", "inputs", "text"]},
        {"key_order": None},
        {"questions": [TrainedQuestion.make_wildcard("noul")]},
        {"questions": []},
    ):
        assert Manifest.read(folder).spec.model_copy(update=change).unwrap(state) == state


def test_an_explanation_names_the_inputs_where_the_caller_put_them(folder, monkeypatch):
    monkeypatch.setattr(explain, "MIN_FALL", 1e-5)  # the state hardly moves random weights
    why = {"x_ask": "all", "x_explain": True}
    plain, wrapped = (
        [span for answer in response["answers"].values() for span in answer["x_explanation"]]
        for response in Decider.load(folder).decide_many(
            [why | {"state": state} for state in (TEXT, like_dspy(text=TEXT))]
        )
    )
    assert plain and wrapped == [span | {"path": ["inputs", "text"]} for span in plain]


def test_versions_that_share_a_question_each_match_it_in_their_own_way(folder):
    later = Manifest.read(folder).spec
    earlier = ModelSpec.model_validate(vars(later) | {"key_order": None})
    plain = next(known.question for known in later.questions if known.id == "round")
    wrapped = plain.model_copy(update={"instructions": like_pydantic_ai(plain.instructions)})
    assert earlier.questions == Manifest.read(folder).spec.questions
    assert later.as_trained(wrapped) == plain
    assert earlier.as_trained(wrapped) == wrapped
    earlier.key_order = []  # as training on from that version leaves it
    assert earlier.as_trained(wrapped) == plain


def test_a_version_from_before_wrappers_were_known_keeps_its_answers(folder, tmp_path):
    manifest = Manifest.read(shutil.copytree(folder, tmp_path / "earlier"))
    manifest.spec.key_order = None
    manifest.write(tmp_path / "earlier")
    decider = Decider.load(tmp_path / "earlier")
    question = decider.questions["round"]
    wrapped = question | {"instructions": like_pydantic_ai(question["instructions"])}
    answers = decider.decide({"state": TEXT, "questions": {"plain": question, "wrapped": wrapped}})["answers"]
    assert answers["wrapped"]["noul"] != answers["plain"]["noul"]
    assert [warning["type"] for warning in answers["wrapped"]["x_warnings"]] == ["untrained_question"]
