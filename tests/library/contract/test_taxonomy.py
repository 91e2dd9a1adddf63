"""Reading an earlier menu, its labels and its costs in a later version's names."""

import random

import pytest

from branchwise.contract.costs import ActionPolicy
from branchwise.contract.requests import Choice
from branchwise.contract.taxonomy import Taxonomy
from menus import NEW, NEW_OPTIONS, OLD, OLD_OPTIONS, RENAMED, choice, record_of, trained_choice

TAXONOMY = Taxonomy([NEW])


def translate(options, taxonomy=TAXONOMY, **fields):
    return taxonomy.translate(Choice(**choice(options, **fields)))


@pytest.mark.parametrize("seed", range(5))
def test_a_merged_option_goes_by_its_first_declared_name_in_any_order(seed):
    groups = translate(random.Random(seed).sample(OLD_OPTIONS, 4)).groups
    assert groups == {"round": ["red"], "square": ["green", "blue"], "small": ["small"]}


def test_names_are_recognised_in_another_case_and_a_current_name_leads_its_group():
    assert translate(["RED", "blue", "square"]).groups == {"round": ["RED"], "square": ["square", "blue"]}


def test_only_an_earlier_menu_of_the_same_question_is_translated():
    assert translate(NEW_OPTIONS) is None
    assert translate(OLD_OPTIONS, instructions="what colour") is None
    assert translate(["green", "blue"]) is None  # the distinction that has gone
    assert translate(OLD_OPTIONS, Taxonomy([NEW, trained_choice(OLD_OPTIONS, name="fine")])) is None


@pytest.mark.parametrize("seed", range(20))
def test_a_record_keeps_its_mass_under_the_new_names_and_conforms_once(seed):
    rng = random.Random(seed)
    options = rng.sample(OLD_OPTIONS, rng.randint(2, 4))
    target = {option: rng.random() for option in options}
    record = TAXONOMY.conform(record_of(options, label=options[0], target=target))
    question = record.questions["kind"]
    assert (question.outcomes, question.label) == (NEW_OPTIONS, RENAMED.get(options[0], options[0]))
    for name, mass in question.target.items():
        assert mass == pytest.approx(sum(p for old, p in target.items() if RENAMED.get(old, old) == name))
    assert TAXONOMY.conform(record) is record


def test_feedback_that_one_part_of_a_merged_option_was_wrong_is_not_taken_for_the_whole():
    def conform(action, outcome):
        record = TAXONOMY.conform(record_of(OLD_OPTIONS, feedback={"action": action, "outcome": outcome}))
        return [question.feedback.action for question in record.questions.values()]

    assert [conform("blue", 1), conform("red", 0), conform("blue", 0)] == [["square"], ["round"], []]


def test_a_renamed_option_is_recalled_by_the_name_that_the_parent_knew():
    assert NEW.recall_names([OLD]).outcomes == ["small", "red", "green", "large"]
    third = trained_choice(["small", "box", "square"], RENAMED | {"red": "box", "round": "box"})
    assert third.recall_names([NEW]).outcomes == ["small", "round", "square"]


def test_costs_and_promises_follow_their_options_and_a_merge_keeps_the_dearer_mistake():
    matrix = {"red": {"green": 3, "blue": 7}, "green": {"blue": 50}, "call": {"red": 0.2}}
    policy = ActionPolicy(
        name="kind",
        question=choice(OLD_OPTIONS),
        costs={"error": 1, "review": 0.1, "matrix": matrix},
        promises=[{"kind": "min_recall", "answer": "red", "rate": 0.9}, {"kind": "error_rate", "rate": 0.1}],
    )
    renamed = policy.rename(NEW.rename(OLD_OPTIONS)).carry_over(NEW.question)
    assert renamed.costs.matrix == {"round": {"square": 7}, "call": {"round": 0.2}}
    assert renamed.table["square"] == {"square": 0, "round": 1, "small": 1, "large": 1}
    assert [promise.answer for promise in renamed.promises] == ["round", None]
