"""Each objective as the trainer puts it together, on bare logits in place of a model."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from branchwise import InputError
from branchwise.contract.records import Record
from branchwise_pipelines.recipe.training import Train
from branchwise_pipelines.train.data.batches import list_rendered, make_examples
from branchwise_pipelines.train.data.schedule import every_row_in_turn, steps
from branchwise_pipelines.train.objectives import proper_reward
from branchwise_pipelines.train.reward import Reward
from branchwise_pipelines.train.worker.loss import Labels, StepLoss
from pages import ROOT, blocks
from tiny import random_model

LEVELS, TRUTH = ["small", "medium", "large"], [0.6, 0.3, 0.1]
SCORE = {"type": "score", "criteria": LEVELS}
EVENTS = [{"label": level} for level, chance in enumerate(TRUTH) for _ in range(round(20 * chance))]
CORRECTNESS = """
def reward(probabilities, question, record):
    return probabilities[question["label"]]
"""
STEPPED = """
def reward(probabilities, question, record):
    answer = max(probabilities, key=probabilities.get)
    if probabilities[answer] < 0.8:
        return 0
    return 1 if answer == question["label"] else -4
"""


@pytest.fixture(scope="module")
def model(backbone):
    return random_model(backbone)


def step_loss(model, records, anchors=None, reward=None, **settings):
    if reward:
        settings["reward"] = "own.py:reward"
    train = Train(batch_size=len(records), shuffle_options=False, **settings)
    step = replace(
        next(steps(train, len(records), every_row_in_turn(len(records), 0))), rows=range(len(records))
    )
    examples = make_examples(list(map(Record.model_validate, records)), step, model.renderer, 0, {})
    return StepLoss(step, examples, 0, 0.2, anchors or {}, reward)


def learned(loss_of):
    """The probabilities at which one set of logits, shared by every record, settles."""
    logits = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.Adam([logits])
    for number in range(200):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - number / 200)
        now = replace(loss_of, step=replace(loss_of.step, number=number, sigma=0.15))
        optimizer.zero_grad()
        now(logits.expand(len(loss_of.examples), 3), loss_of.examples).loss.backward()
        optimizer.step()
    return logits.softmax(-1).tolist()


def scores(answers):
    return [{"state": "a box", "questions": {"size": SCORE | answer}} for answer in answers]


def load_reward(code, folder):
    (folder / "own.py").write_text(code)
    return Reward.named(f"{folder}/own.py:reward")


@pytest.mark.parametrize("beside", [0, 1])
@pytest.mark.parametrize("objective", ["cross_entropy", "brier", "ranked", "rlcd", "paired"])
def test_a_proper_objective_recovers_known_probabilities(model, objective, beside):
    loss_of = step_loss(model, scores(EVENTS), objective=objective, cross_entropy_weight=beside)
    assert learned(loss_of) == pytest.approx(TRUTH, abs=0.03)


def test_rewarding_correctness_alone_does_not(model, tmp_path):
    loss_of = step_loss(model, scores(EVENTS))
    stage = loss_of.step.stage.model_copy(update={"objective": "reward"})
    rewarded = replace(
        loss_of, step=replace(loss_of.step, stage=stage), reward=load_reward(CORRECTNESS, tmp_path)
    )
    assert learned(rewarded)[0] > 0.95


def logged():
    """Every action on every event, so the log is exact."""
    return scores(
        {"feedback": {"action": action, "outcome": action == event["label"], "propensity": 1 / 3}}
        for event in EVENTS[::2]
        for action in range(3)
    )


def test_cross_entropy_recovers_them_from_partial_feedback_too(model):
    assert learned(step_loss(model, logged())) == pytest.approx(TRUTH, abs=0.01)


def test_reinforce_tilts_the_starting_model_by_each_actions_outcome(model):
    start = torch.tensor([0.2, 0.3, 0.5])
    anchors = dict.fromkeys(range(30), start.log()[None])
    loss_of = step_loss(model, logged(), anchors, objective="feedback", anchor_weight=0.5)
    optimum = (start.log() + torch.tensor(TRUTH) / 0.5).softmax(-1)
    assert learned(loss_of) == pytest.approx(optimum.tolist(), abs=0.015)


@pytest.mark.parametrize("objective", ["brier", "rlcd", "paired"])
def test_the_cross_entropy_term_and_a_records_weight(model, objective):
    def loss(weight=1, **settings):
        loss_of = step_loss(model, [scores(EVENTS)[0] | {"weight": weight}], objective=objective, **settings)
        return loss_of(torch.tensor([TRUTH]).log(), loss_of.examples).loss.item()

    alone = loss(cross_entropy_weight=0)
    assert loss() == alone
    assert loss(3, cross_entropy_weight=2) == pytest.approx(3 * (alone - 2 * math.log(0.6)), abs=1e-5)


def test_permutation_kl_compares_options_by_name(model):
    chances = {"red": 0.1, "green": 0.2, "blue": 0.3, "box": 0.4}
    choice = {"type": "choice", "criteria": dict.fromkeys(chances), "label": "box"}
    record = {"state": "a", "questions": {"q": choice}}
    loss_of = step_loss(model, [record], permutation_weight=2, permutation_share=1)
    order = loss_of.examples[0].copies["q"].outcomes
    assert order != list(chances)

    def loss(again):
        return loss_of(torch.tensor([list(chances.values()), again]).log(), loss_of.examples).loss.item()

    assert loss([chances[name] for name in order]) == pytest.approx(-math.log(0.4))
    both_ways = sum((p - 0.25) * math.log(p / 0.25) for p in chances.values())
    assert loss([0.25] * 4) == pytest.approx(-math.log(0.4) + both_ways, abs=1e-6)


CONVERSATION = {
    "state": ["red box " * 20, "a small box", "the large round box"],
    "conversation": True,
    "questions": {
        "ends": {"type": "noul", "instructions": "red", "label": True},
        "size": SCORE | {"label": 0},
    },
}


def test_td_bootstraps_each_question_from_its_next_prefix(model):
    loss_of = step_loss(model, [CONVERSATION, *scores(EVENTS[:1])], td_lambda=0.5)
    noul, third = [[0.9, 0.1, 0], [0.6, 0.4, 0], [0.2, 0.8, 0]], [1 / 3] * 3
    logits = torch.tensor([*(row for turn in noul for row in (turn, third)), third]).log().requires_grad_()
    loss_of(logits, loss_of.examples).loss.backward()
    targets = logits.softmax(-1) - logits.grad
    assert targets[0:6:2, 1].tolist() == pytest.approx([0.65, 0.9, 1])
    assert targets[[1, 3, 5, 6], 0].tolist() == pytest.approx([1 / 2, 2 / 3, 1, 1])


@pytest.mark.parametrize("schema_first_from", [None, 2])
def test_one_pass_answers_every_prefix_as_if_the_later_turns_were_not_there(backbone, schema_first_from):
    model = random_model(backbone, schema_first_from, score="pointer")
    (example,) = step_loss(model, [CONVERSATION]).examples
    prefixes = [Record.model_validate(CONVERSATION | {"state": CONVERSATION["state"][:n]}) for n in (1, 2, 3)]
    alone = [model.renderer.render(prefix) for prefix in prefixes]
    torch.testing.assert_close(
        model(list_rendered([example])),
        torch.cat([model([prefix]) for prefix in alone]),
        atol=1e-5,
        rtol=0,
    )
    assert example.rendered.compute_tokens < 0.8 * sum(prefix.compute_tokens for prefix in alone)


def test_a_loss_that_is_not_finite_names_its_rows(model):
    loss_of = step_loss(model, scores(EVENTS[:3]))
    logits = torch.tensor([[0, 0, 0], [0, math.nan, 0], [0, 0, 0]])
    assert loss_of(logits, loss_of.examples).non_finite_rows == [1]


@pytest.mark.parametrize(
    ("body", "message"),
    [("1 / 0", "raised ZeroDivisionError"), ("None", "returned None"), ("float('nan')", "finite number")],
)
def test_a_faulty_reward_is_a_clear_error(model, tmp_path, body, message):
    reward = load_reward(f"def reward(*_): return {body}", tmp_path)
    with pytest.raises(InputError, match=message):
        reward.compute(torch.zeros(1, 1, 3), step_loss(model, scores(EVENTS[:1])).examples)


@pytest.mark.parametrize(
    "body", ["1", "None", "[1, 2]", "[1, 2, float('inf')]", "'abc'", "[{}] * 3", "draws"]
)
def test_a_faulty_reward_on_arrays_is_a_clear_error(model, tmp_path, body):
    reward = replace(load_reward(f"def reward(draws, *_): return {body}", tmp_path), takes_arrays=True)
    with pytest.raises(InputError, match=r"(?s)'size'.*a finite number for each row.*were 3"):
        reward.compute(torch.zeros(3, 1, 3), step_loss(model, scores(EVENTS[:1])).examples)


def menus(*sizes):
    """One record for each size, which also asks a Noul."""
    return [
        {
            "state": f"box {size}",
            "questions": {
                "round": {"type": "noul", "instructions": "round", "label": True},
                "which": {"type": "choice", "criteria": dict.fromkeys(map(str, range(size))), "label": "1"},
            },
        }
        for size in sizes
    ]


def random_logits(loss_of, spread):
    torch.manual_seed(0)
    asked = [question for example in loss_of.examples for question in example.asked]
    rows = [spread * torch.randn(len(question.outcomes)) for question in asked]
    return pad_sequence(rows, batch_first=True, padding_value=-math.inf).requires_grad_()


def gradient(loss_of, logits):
    return torch.autograd.grad(loss_of(logits, loss_of.examples).loss, logits)[0]


@pytest.mark.parametrize("spread", [0.1, 2, 30])
def test_one_step_of_rlcd_follows_the_rewards_gradient_on_any_menu(model, spread):
    """With the largest spread, most answers are confidently wrong."""
    loss_of = step_loss(model, menus(2, 3, 20, 63, 64, 77, 255), objective="rlcd")
    logits = random_logits(loss_of, spread)
    labels = Labels.build(loss_of.examples)
    (exact,) = torch.autograd.grad(-proper_reward(logits, labels.targets_QK, labels.ordinal_Q).sum(), logits)
    sampled = gradient(loss_of, logits)
    counts = exact.norm(dim=1) > 0.1
    assert counts.sum() >= 7
    assert torch.cosine_similarity(sampled, exact)[counts].min() > 0.98
    assert (sampled.norm(dim=1) / exact.norm(dim=1))[counts].mean() == pytest.approx(1, abs=0.15)


def test_a_reward_on_arrays_trains_as_the_same_reward_on_single_draws(model, tmp_path):
    single = load_reward(CORRECTNESS, tmp_path)
    code = "def reward(draws, question, _): return draws[:, question['outcomes'].index(question['label'])]"
    on_arrays = replace(load_reward(code, tmp_path), takes_arrays=True)
    loss_of = step_loss(model, [CONVERSATION, *menus(5, 3)], objective="reward", noise_draws=8, reward=single)
    logits = random_logits(loss_of, 1)
    expected = gradient(loss_of, logits)
    torch.testing.assert_close(gradient(replace(loss_of, reward=on_arrays), logits), expected)
    assert (expected * Labels.build(loss_of.examples).targets_QK).sum(1).max() < 0


@pytest.mark.parametrize(("takes_arrays", "draws"), [(False, [1] * 32), (True, [64, 101])])
def test_a_reward_gets_many_draws_only_where_they_are_cheap(model, tmp_path, takes_arrays, draws):
    code = f"""
def reward(draws, *_):
    rewards = {"draws[:, 0]" if takes_arrays else "0"}
    with open(__file__ + ".calls", "a") as file:
        print({"len(draws)" if takes_arrays else 1}, file=file)
    return rewards
"""
    reward = replace(load_reward(code, tmp_path), takes_arrays=takes_arrays)
    loss_of = step_loss(model, menus(100), objective="reward", reward=reward)
    gradient(loss_of, random_logits(loss_of, 1))
    assert list(map(int, (tmp_path / "own.py.calls").read_text().split())) == draws


@pytest.mark.parametrize("written", ["in the docs", "in the recipe", "on one draw"])
def test_the_documented_reward_pays_right_answers_of_every_type(model, tmp_path, written):
    code = {
        "in the docs": blocks(ROOT / "docs/training.md", "python")[-1],
        "in the recipe": (ROOT / "pipelines/recipes/smart_home_reward.py").read_text(),
        "on one draw": STEPPED,
    }[written]
    reward = replace(load_reward(code, tmp_path), takes_arrays=written != "on one draw")
    questions = {
        "noul": {"type": "noul", "instructions": "red", "label": True},
        "score": SCORE | {"target": {"0": 1, "1": 3}},
        "choice": {"type": "choice", "criteria": {"red": None, "blue": None}, "label": "blue"},
    }
    examples = step_loss(model, [{"state": "a", "questions": questions}]).examples
    draws = torch.tensor([[[0.0, 9, -math.inf]] * 3, [[9.0, 0, -math.inf]] * 3, [[0.0, 0, -math.inf]] * 3])
    assert reward.compute(draws, examples).tolist() == [[1] * 3, [-4] * 3, [0] * 3]
