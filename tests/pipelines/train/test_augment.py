"""Augmentation is keyed by seed and step, and never loses track of an answer."""

import json
from collections import Counter

import pytest

from branchwise.contract.records import Record
from branchwise_pipelines.recipe.training import Stage
from branchwise_pipelines.train.data.augment import IRRELEVANT_NAMES, NONE_NAMES
from branchwise_pipelines.train.data.batches import make_examples
from branchwise_pipelines.train.data.schedule import Step
from tiny import WORDS, random_model

OPTIONS, LEVELS = WORDS[:6], ["small", "medium", "large"]
EVERYTHING = {
    "irrelevant_option": 0.3,
    "none_right": 0.3,
    "none_wrong": 0.3,
    "drop_questions": 0.3,
    "filler": 0.5,
}


def record(row, state="a box", options=OPTIONS):
    gold, runner_up = options[row % 6], options[(row + 1) % 6]
    choice = {"type": "choice", "instructions": "which", "criteria": dict.fromkeys(options), "label": gold}
    questions = {
        "hard": choice,
        "soft": choice | {"label": None, "target": {gold: 3, runner_up: 1}},
        "size": {"type": "score", "instructions": "what size", "criteria": LEVELS, "label": row % 3},
    }
    return Record.model_validate({"state": state, "questions": questions})


@pytest.fixture(scope="module")
def state_first(backbone):
    return random_model(backbone, schema_first_from=None)


def examples(model, augment, rows=range(12), step=1, seed=0, rewordings={}, **made):  # noqa: B006
    planned = Step(step, Stage(augment=augment), 0, 0.0, 0.0, 0.0, list(rows), False, False)
    return make_examples([record(row, **made) for row in rows], planned, model.renderer, seed, rewordings)


def varied(*arguments, **options):
    return [example.record for example in examples(*arguments, **options)]


def test_a_record_depends_on_seed_step_and_row_but_not_on_its_batch(state_first):
    def fifth(rows, **key):
        return varied(state_first, EVERYTHING | {"filler": 1, "filler_tokens": 300}, rows, **key)[
            rows.index(5)
        ].as_json()

    assert fifth([5]) == fifth([9, 5, 2])
    assert len({fifth([5]), fifth([5], step=2), fifth([5], seed=1)}) == 3


@pytest.mark.parametrize("schema_first_from", [None, 4])
def test_targets_follow_their_options_at_the_asked_rates(backbone, schema_first_from):
    model, seen = random_model(backbone, schema_first_from), Counter()
    for step in range(300):
        for row, made in enumerate(
            varied(model, {"irrelevant_option": 0.2, "none_right": 0.1, "none_wrong": 0.3}, range(6), step)
        ):
            gold, runner_up = OPTIONS[row], OPTIONS[(row + 1) % 6]
            hard, soft, size = made.questions.values()
            assert (size.criteria, size.label) == (LEVELS, row % 3)
            assert hard.label == gold if gold in hard.criteria else hard.label in NONE_NAMES

            expected = Counter()
            for name, mass in ((gold, 0.75), (runner_up, 0.25)):
                expected[name if name in soft.criteria else min(set(soft.criteria) & set(NONE_NAMES))] += mass
            assert soft.distribution() == [expected[name] for name in soft.criteria]

            has_none, has_irrelevant = (
                bool(set(hard.criteria) & set(n)) for n in (NONE_NAMES, IRRELEVANT_NAMES)
            )
            seen.update(
                right=hard.label != gold, wrong=has_none and hard.label == gold, irrelevant=has_irrelevant
            )
    assert {kind: n / 1800 for kind, n in seen.items()} == pytest.approx(
        {"right": 0.1, "wrong": 0.3, "irrelevant": 0.2}, abs=0.05
    )


def test_under_schema_first_a_steps_records_share_one_menu(backbone, state_first):
    def menus(model, step):
        made = examples(
            model,
            EVERYTHING | {"drop_questions": 0, "filler": 0},
            step=step,
            rewordings={"which": ["what", "and"]},
        )
        return {(q.instructions, *q.criteria) for example in made for q in [example.record.questions["hard"]]}

    model = random_model(backbone, schema_first_from=4)
    by_step = [menus(model, step) for step in range(20)]
    assert {len(own) for own in by_step} == {1}
    assert {wording for own in by_step for wording, *_ in own} == {"which", "what", "and"}
    assert len(menus(state_first, 1)) > 6


def test_a_menu_with_a_catch_all_gets_no_second(state_first):
    options = [*OPTIONS[:5], "Other"]
    for made in varied(state_first, {"none_right": 1}, options=options):
        assert set(made.questions["hard"].criteria) == set(options)


def test_siblings_vary_and_one_always_stays(state_first):
    assert {len(made.questions) for made in varied(state_first, {"drop_questions": 0.5}, range(60))} == {
        1,
        2,
        3,
    }


@pytest.mark.parametrize("state", ["a red box", ["a", "red box"], {"preamble": "a", "box": "red"}])
def test_filler_buries_the_whole_state_at_any_depth(state_first, state):
    plain, depths = examples(state_first, {}, state=state)[0].rendered.usage_tokens, []
    for example in examples(state_first, {"filler": 1, "filler_tokens": 600}, range(30), state=state):
        buried = example.record.state
        assert type(buried) is type(state)
        depths.append(json.dumps(buried).index(json.dumps(state)[1:-1]))
        assert plain <= example.rendered.usage_tokens < plain + 640
    assert min(depths) < 100
    assert max(depths) > 200 or isinstance(state, dict)


def test_a_record_that_only_just_fits_is_trained_as_it_is(backbone):
    model = random_model(backbone, schema_first_from=None)
    model.spec.limits.path_tokens = max(path.end for path in examples(model, {})[0].rendered.paths)
    for made in varied(model, {"irrelevant_option": 1}):
        assert set(made.questions["hard"].criteria) == set(OPTIONS)
