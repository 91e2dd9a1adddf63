from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

from branchwise.contract.records import Record
from branchwise.quality.regression import (
    PENALTIES,
    LabelledVectors,
    fit_regression,
    out_of_fold,
    solve_at_best_penalty,
)

NAMES = ["a", "b", "c"]


def make_rows(vectors, answers, order=lambda number: NAMES, **options):
    rows = options.pop("rows", None) or LabelledVectors(NAMES)
    for number, (vector, answer) in enumerate(zip(vectors, answers, strict=True)):
        known = answer if isinstance(answer, dict) else {"label": NAMES[answer]}
        question = {"type": "choice", "criteria": dict.fromkeys(order(number)), **known}
        record = Record(state=f"state {number}", questions={"q": question})
        rows.add(vector, record.questions["q"], record, **options)
    return rows


def drawn(count, signal=1.5, seed=0):
    generator = torch.Generator().manual_seed(seed)
    answers = torch.randint(3, (count,), generator=generator)
    return torch.randn(count, 8, generator=generator) + signal * torch.eye(3, 8)[
        answers
    ] + 5, answers.tolist()


def chances(fit, vectors):
    return (vectors @ fit.weights_KC[:, :-1].T + fit.weights_KC[:, -1]).softmax(-1)


def test_it_reaches_the_optimum_that_scikit_learn_finds():
    vectors, answers = drawn(300)
    fit = fit_regression(make_rows(vectors, answers))
    centred = vectors - vectors.mean(0)
    inputs = np.c_[centred / centred.square().sum(1).mean().sqrt(), np.ones(300)]
    theirs = LogisticRegression(C=1 / fit.penalty, fit_intercept=False, tol=1e-10).fit(inputs, answers)
    assert chances(fit, vectors).numpy() == pytest.approx(theirs.predict_proba(inputs), abs=2e-3)


def test_noise_gets_a_strong_penalty_and_held_out_answers_do_not_flatter():
    generator = torch.Generator().manual_seed(0)
    vectors, answers = torch.randn(90, 200, generator=generator), drawn(90)[1]
    fit = fit_regression(make_rows(vectors, answers))
    assert fit.penalty >= PENALTIES[1] > fit_regression(make_rows(*drawn(300, 4))).penalty
    logits = out_of_fold(make_rows(vectors, answers), fit.penalty)
    held_out = (logits.argmax(1) == torch.tensor(answers)).float().mean()
    assert held_out < 0.45 < 0.55 < (chances(fit, vectors).argmax(1) == torch.tensor(answers)).float().mean()


def test_the_order_in_which_records_list_their_options_changes_nothing():
    vectors, answers = drawn(60)
    plain = fit_regression(make_rows(vectors, answers))
    turned = make_rows(vectors, answers, lambda number: NAMES[number % 3 :] + NAMES[: number % 3])
    assert torch.equal(fit_regression(turned).weights_KC, plain.weights_KC)


def test_rows_that_only_judge_are_not_learned():
    vectors, answers = drawn(100)
    rows = make_rows(
        torch.full((200, 8), 5.0) + 3 * torch.eye(8)[0],
        [1] * 200,
        rows=make_rows(vectors, answers),
        times=0,
    )
    fit = fit_regression(rows)
    assert chances(fit, rows.vectors[-1]).argmax() == 0


def test_it_learns_from_hearing_only_which_actions_were_wrong():
    vectors, answers = drawn(400, 3)
    wrong = [
        {"feedback": {"action": NAMES[(answer + 1 + row % 2) % 3], "outcome": 0}}
        for row, answer in enumerate(answers)
    ]
    fit = fit_regression(make_rows(vectors, wrong))
    assert (chances(fit, vectors).argmax(1) == torch.tensor(answers)).float().mean() > 0.9


def test_one_row_moves_the_fit_towards_its_label():
    fit = fit_regression(make_rows(torch.ones(1, 8), [2]))
    assert chances(fit, torch.ones(8)).argmax() == 2


@pytest.mark.parametrize("labels", [1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_a_label_or_two_an_outcome_improve_on_a_fair_prior(labels, seed):
    generator = torch.Generator().manual_seed(seed)
    names = [f"intent {number}" for number in range(40)]
    centres = F.normalize(torch.randn(40, 64, generator=generator))

    def near(vectors, noise):
        return F.normalize(vectors + noise * torch.randn(vectors.shape, generator=generator))

    rows = LabelledVectors(names)
    for number, vector in enumerate(near(centres.repeat(labels, 1), 0.2)):
        question = {"type": "choice", "criteria": dict.fromkeys(names), "label": names[number % 40]}
        record = Record(state=f"state {seed} {number}", questions={"q": question})
        rows.add(vector, record.questions["q"], record)
    prior = F.pad(8 * near(centres, 0.2), (0, 1))
    unseen = F.pad(near(centres.repeat(50, 1), 0.2), (0, 1), value=1.0)

    def accuracy(weights):
        return ((unseen @ weights.T).argmax(1) == torch.arange(2000) % 40).float().mean()

    problem, inputs, folds = rows.pose()
    solution, _ = solve_at_best_penalty(
        replace(problem, offsets_NK=torch.stack(rows.vectors) @ prior[:, :-1].T), folds
    )
    change = inputs.as_change(solution.weights_DFK[:, -1])
    assert (
        accuracy(prior + torch.cat([change.vectors_DK.T, change.bias_K[:, None]], 1)) > accuracy(prior) + 0.1
    )
