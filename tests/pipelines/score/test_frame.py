"""Plain texts and DataFrames, given to a `Decider`."""

import json

import numpy as np
import pandas
import pytest

from answers import save_checkpoint, save_encoder_checkpoint
from archives import ARCHIVES, unpacked
from branchwise import Decider, InputError
from toy_task import QUESTIONS

TEXTS = ["a small red square", "the large blue round"]


@pytest.fixture(scope="module")
def decider(tmp_path_factory):
    with unpacked(ARCHIVES / "version-1.tar.xz", tmp_path_factory.mktemp("frames")) as root:
        yield Decider.load(next(root.glob("home/checkpoints/*")))


def test_a_text_is_asked_the_models_own_questions(decider):
    expand = decider.decide({"state": TEXTS[0], "questions": QUESTIONS})
    for response in (decider.decide(TEXTS[0]), decider.decide_many(TEXTS)[0]):
        assert response["answers"]["round"] == pytest.approx(expand["answers"]["round"], abs=1e-5)
    for one in (TEXTS[0], {"state": TEXTS[0], "x_ask": "all"}, None):
        with pytest.raises(InputError, match="For one, use decide"):
            decider.decide_many(one)
    with pytest.raises(InputError, match=r"requests\[1\]: must be a text"):
        decider.decide_many([TEXTS[0], None])


def test_a_series_of_texts_keeps_its_index_and_one_of_requests_gives_a_list(decider):
    answers = decider.decide_many(pandas.Series([None, *TEXTS], index=[7, 8, 9]))
    assert answers["error"].notna().to_dict() == {7: True, 8: False, 9: False}
    (response,) = decider.decide_many(pandas.Series([{"state": TEXTS[0], "x_ask": "all"}]))
    assert response["answers"]["colour"]["choice"] == answers["colour"][8]


@pytest.mark.parametrize("columns", [["text", "other"], ["TEXT", "other"], ["body"], [0]])
def test_a_frame_gives_a_frame_under_its_index_and_a_bad_row_only_its_error(decider, columns):
    frame = pandas.DataFrame(dict.fromkeys(columns, (TEXTS[0], np.nan, TEXTS[1])), index=["b", "a", "b"])
    answers = decider.decide_many(frame)
    assert (list(answers.index), list(frame.columns)) == (["b", "a", "b"], columns)
    assert answers["error"].notna().tolist() == [False, True, False]
    for (_, row), response in zip(answers.loc["b"].iterrows(), decider.decide_many(TEXTS), strict=True):
        colour, _, is_round = response["answers"].values()
        assert (row["colour"], row["round.action"]) == (colour["choice"], is_round["x_action"])
        tops = max(colour["probabilities"].values()), max(is_round["noul"], 1 - is_round["noul"])
        assert (row["colour.top_probability"], row["round.top_probability"]) == pytest.approx(tops, abs=1e-5)
    assert list(decider.decide_many(frame[:0]).columns) == list(answers.columns)


def test_a_frame_that_does_not_say_where_the_text_is(decider):
    for columns in ({"body": TEXTS, "state": ["CA", "NY"]}, {"id": [1, 2]}):
        with pytest.raises(InputError, match="no column 'text'"):
            decider.decide_many(pandas.DataFrame(columns))
    with pytest.raises(InputError, match="Two columns are named 'text'"):
        decider.decide_many(pandas.DataFrame([TEXTS], columns=["text", "text"]))


def test_models_with_no_recipe(backbone, backbone_of, tmp_path):
    general = Decider.load(save_checkpoint(tmp_path / "general", backbone))
    for given in (TEXTS, pandas.DataFrame({"state": TEXTS})):
        with pytest.raises(InputError, match="no questions of its own"):
            general.decide_many(given)
    fixed = Decider.load(save_encoder_checkpoint(tmp_path / "fixed", backbone_of("bert"), "apart"))
    for answers in (
        general.decide_many(pandas.DataFrame({"state": TEXTS, "questions": [QUESTIONS] * 2})),
        fixed.decide_many(pandas.DataFrame({"body": TEXTS})),
    ):
        assert [list(json.loads(cell)) for cell in answers["answers"]] == [list(QUESTIONS)] * 2
