import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from branchwise.contract.costs import ActionPolicy
from branchwise_pipelines.decision_log import outcomes as matching
from branchwise_pipelines.decision_log.outcomes import KnownOutcome
from logged import answered, decision, match, outcome
from toy_task import COLOURS, QUESTIONS

STARS = {"type": "score", "instructions": "stars", "criteria": ["1", "2", "3"]}


@pytest.mark.parametrize(
    ("said", "known", "fates"),
    [
        (
            [{"label": "blue"}, {"question": "Colour.", "label": "Blue"}],
            KnownOutcome("blue"),
            {"duplicate": 1},
        ),
        ([{"label": "blue"}, {"label": "green"}], KnownOutcome("green"), {"replaced": 1}),
        (
            [{"label": "blue"}, {"label": "green"}, {"label": "blue"}],
            KnownOutcome("green"),
            {"replaced": 1, "duplicate": 1},
        ),
        (
            [{"label": "blue"}, {"label": "green"}, {"label": "blue", "revision": 1}],
            KnownOutcome("blue"),
            {"replaced": 2},
        ),
        (
            [{"label": "blue", "revision": 2}, {"label": "green", "revision": 1}],
            KnownOutcome("blue"),
            {"replaced": 1},
        ),
        ([{"label": "blue"}, {"was_right": False}], KnownOutcome("blue"), {"duplicate": 1}),
        ([{"label": "blue"}, {"was_right": True}], KnownOutcome(was_right=True), {"replaced": 1}),
        ([{"was_right": False}, {"label": "blue"}], KnownOutcome("blue"), {"replaced": 1}),
        ([{"label": "pink"}, {"was_right": False}], KnownOutcome(was_right=False), {"unmatched": 1}),
    ],
)
def test_duplicates_count_once_and_a_correction_replaces(said, known, fates):
    own = decision()
    (case,), tally = match([own, own], [outcome(own, **each) for each in said])
    assert (case.known, tally.fates, tally.decisions) == ({"colour": known}, {"used": 1, **fates}, 1)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.fixed_dictionaries({"label": st.sampled_from([*COLOURS, "pink"]), "revision": st.integers(0, 2)})
        | st.fixed_dictionaries({"was_right": st.booleans(), "revision": st.integers(0, 2)}),
        min_size=1,
    ),
    st.data(),
)
def test_every_outcome_has_one_fate_and_sending_any_again_changes_nothing(said, data):
    own = decision()
    first = [outcome(own, **each) for each in said]
    again = first + data.draw(st.lists(st.sampled_from(first)))
    ((once,), _), ((twice,), tally) = match([own], first), match([own], again)
    assert once.known == twice.known
    assert tally.fates.total() == len(again)


@pytest.mark.parametrize(
    ("question", "action", "said", "expected"),
    [
        (QUESTIONS["size"], "0", {"label": " LARGE"}, 2),
        (QUESTIONS["size"], "0", {"label": 1}, 1),
        (QUESTIONS["size"], "0", {"label": "1.0"}, 1),
        (QUESTIONS["size"], "0", {"label": 3}, None),
        (QUESTIONS["size"], "0", {"label": True}, None),
        (STARS, "0", {"label": "1"}, 0),
        (STARS, "0", {"label": "0"}, None),
        (STARS, "0", {"label": 0}, 0),
        (QUESTIONS["round"], "true", {"label": "No"}, False),
        (QUESTIONS["round"], "true", {"was_right": False}, False),
        (QUESTIONS["round"], "false", {"was_right": False}, True),
        ({"type": "choice", "criteria": {"us": None, "US": None}}, "us", {"label": "US"}, "US"),
        ({"type": "choice", "criteria": {"us": None, "US": None}}, "us", {"label": "Us"}, None),
    ],
)
def test_a_label_may_be_spelled_as_people_do_and_is_never_guessed(question, action, said, expected):
    own = decision(q=answered(question, [1], action))
    (case,), tally = match([own], [outcome(own, "q", **said)])
    if expected is None:
        assert tally.summary()["unmatched"] == {matching.NO_ANSWER: 1}
    else:
        assert case.record().questions["q"].label == expected


def test_a_verdict_on_an_action_becomes_feedback_with_its_propensity():
    own = decision(colour=answered(QUESTIONS["colour"], [0.7, 0.2, 0.1], "green", {"red": 0.9, "green": 0.1}))
    (case,), _ = match([own], [outcome(own, was_right=True)])
    question = case.record().questions["colour"]
    assert (question.label, dict(question.feedback)) == (
        None,
        {"action": "green", "outcome": 1, "propensity": 0.1},
    )


def test_what_matches_nothing_is_listed_with_its_reason():
    reviewed = decision(colour=answered(QUESTIONS["colour"], [0.4, 0.3, 0.3], "review", acted_on=None))
    told = [
        outcome(decision(), label="red"),
        outcome(reviewed, "size", label=1),
        outcome(reviewed, was_right=True),
    ]
    (case,), tally = match([reviewed], told)
    assert case.known == {}
    assert [own["reason"] for own in tally.examples] == [
        matching.NO_QUESTION,
        matching.NEEDS_A_LABEL,
        matching.NO_DECISION,
    ]


def test_an_action_of_the_users_own_stands_for_the_one_answer_that_it_suits():
    matrix = {"queue": {"small": 0, "medium": 1, "large": 9}, "page": {"small": 3, "medium": 2, "large": 0}}
    policy = ActionPolicy(name="size", question=QUESTIONS["size"], costs={"matrix": matrix, "review": 1})
    assert [policy.infer_answer(action) for action in ("page", "queue", "review")] == ["2", None, None]
