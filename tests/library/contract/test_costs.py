import numpy as np
import pytest

from answers import predicted, save_checkpoint, write_records
from branchwise import Decider, InputError
from branchwise.contract.costs import Costs
from branchwise.formats.manifest import Manifest
from branchwise.lifecycle.costs import set_costs
from branchwise.quality import thresholds
from toy_task import QUESTIONS


def make_policy(kind, count=2, **costs):
    (policy,) = thresholds.bind({kind: Costs(**costs)}, [predicted(kind, [0.0] * count, 0).record])
    return policy


def test_a_false_alarm_of_1_and_a_miss_of_9_give_a_threshold_of_a_tenth(backbone, tmp_path):
    policy, rng = make_policy("noul", false_alarm=1, miss=9), np.random.default_rng(0)
    assert [policy.actions[index] for index in policy.choose(np.array([[0.901, 0.099], [0.899, 0.101]]))] == [
        "false",
        "true",
    ]
    chances = rng.random(4000)
    predictions = [predicted("noul", np.log([1 - p, p]), rng.random() < p, str(p)) for p in chances]
    manifest = Manifest.read(save_checkpoint(tmp_path, backbone)).model_copy(update={"policies": [policy]})
    (swept,) = thresholds.sweep(predictions, manifest)
    assert swept.threshold == 0.1
    assert min(swept.threshold_sweep, key=lambda point: point[1])[0] == pytest.approx(0.1, abs=0.04)
    assert dict(swept.threshold_sweep)[0.1] == pytest.approx(swept.cost)
    assert swept.interval[0] < 0.45 < swept.interval[1] < swept.top_answer_cost

    manifest.policies = [make_policy("noul", false_alarm=1, miss=9, review=0.45)]
    (swept,) = thresholds.sweep(predictions, manifest)
    assert [tuple(band.values()) for band in swept.bands] == [
        (0, "false"),
        (0.05, "review"),
        (0.55, "true"),
    ]
    curve = dict(swept.review_sweep)
    assert (curve[0.5], curve[1]) == (pytest.approx(swept.cost, abs=0.01), pytest.approx(0.45))


def test_a_matrix_may_name_its_own_actions_and_levels_by_their_text():
    rows = {"wait": {"Level 0": 0, "level 1": 2, "2": 20}, "page": {"0": 3, "1": 1, "2": 0}}
    policy = make_policy("score", 3, matrix=rows)
    assert [
        policy.actions[index] for index in policy.choose(np.array([[0.9, 0.05, 0.05], [0.7, 0.1, 0.2]]))
    ] == ["wait", "page"]


@pytest.mark.parametrize(
    ("kind", "costs", "message"),
    [
        ("choice", {"false_alarm": 1, "miss": 9}, "are for a noul"),
        ("choice", {"matrix": {"go": {"option 0": 1}}}, "no cost for 'option 1'"),
        ("choice", {"error": 1, "matrix": {"go": {"optoin 1": 1}}}, "Did you mean 'option 1'"),
        ("choice", {"error": 1, "matrix": {"optoin 1": {}}}, "did you mean 'option 1'"),
        ("noul", {"matrix": {"go": {"yes": 1, "no": 0}}}, "only one action"),
        ("noul", {"error": 1, "review": 1, "matrix": {"review": {}}}, "named `review` already"),
    ],
)
def test_incomplete_costs_are_refused(kind, costs, message):
    with pytest.raises(InputError, match=message):
        make_policy(kind, **costs)


def test_a_policy_follows_its_questions_content_and_not_its_id(backbone, tmp_path):
    folder, colour = save_checkpoint(tmp_path / "model", backbone), QUESTIONS["colour"]
    data = write_records(
        tmp_path / "data.jsonl", [{"state": "red", "questions": {"colour": colour | {"label": "red"}}}]
    )
    (costs := tmp_path / "costs.yaml").write_text(
        "costs:\n  colour: {error: 1, matrix: {Green: {red: 0, blue: 0}}}"
    )
    set_costs(str(folder), data, costs)
    questions = {
        "renamed": colour | {"criteria": dict.fromkeys(["blue", "red", "green"])},
        "colour": colour | {"instructions": "what colour"},
    }
    answers = Decider.load(folder).decide({"state": "a box", "questions": questions})["answers"]
    assert answers["renamed"]["x_action"] == "green"
    assert answers["colour"]["x_action"] == "review"

    costs.write_text("costs: {colour: null}")
    set_costs(str(folder), data, costs)
    assert Manifest.read(folder).policies == []
    for text, message in [
        ("costs: {color: {error: 1}}", "Did you mean 'colour'"),
        ("costs: {colour: {miss: 1}}", "give both"),
        ("costs: {colour: {error: .nan}}", "costs.colour.error"),
        ("colour: {error: 1}", "unknown key 'colour'"),
        ("", "holds no settings"),
    ]:
        costs.write_text(text)
        with pytest.raises(InputError, match=message):
            set_costs(str(folder), data, costs)
