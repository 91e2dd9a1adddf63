"""Fitting a probe: a regression on one layer's states, blended with the model's own answer.

Shapes: N rows, L layers, E model width, K outcomes, F folds.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from branchwise.model.linear import LinearChange
from branchwise.quality.blending import Blended, draw_line, fit_biases, mix, summarise
from branchwise.quality.inputs import DenseInputs
from branchwise.quality.members import BlendMember
from branchwise.quality.regression import Folds, is_clearly_less, solve_at_best_penalty
from branchwise.quality.solver import Problem

# Of the model's depth. Earlier layers have not yet taken in the question.
_DEPTHS = (1 / 2, 7 / 12, 2 / 3, 3 / 4, 5 / 6, 11 / 12)
_OWN_SCALES = 2 ** torch.linspace(-4, 3, 15)
_USUAL_OWN = {"own": 1.0, "lean": 0.5, "frequencies": 0.5}
_USUAL = {"own": 0.7, "states": 0.4, "lean": 0.35, "frequencies": 0.65}
_USUAL_ALONE = {"states": 1.0, "frequencies": 1.0}
# With fewer rows to judge by, the model's own answer always stays.
MIN_ROWS_TO_STOP_EARLY = 100


class FittedProbe(NamedTuple):
    layer: int
    blended: Blended


def list_layers(depth: int) -> list[int]:
    return sorted({max(1, round(share * depth)) for share in _DEPTHS})


def _split_own(own_NK: Tensor, folds: Folds, frequencies: BlendMember) -> list[BlendMember]:
    """Returns the model's logits at the scale that suits the labels, as their mean and what is left."""
    weights_N = folds.training_NF[:, -1]
    mean_K = weights_N @ own_NK / weights_N.sum()
    scaled_NSK = (own_NK - mean_K)[:, None] * _OWN_SCALES[:, None] + frequencies.logits_NFK[:, -1:]
    scale = float(_OWN_SCALES[(weights_N @ folds.targets.losses(scaled_NSK.log_softmax(2))).argmin()])
    logits_NFK = (scale * (own_NK - mean_K))[:, None].expand_as(frequencies.logits_NFK)
    return [
        BlendMember("own", logits_NFK, LinearChange.of_bias(-scale * mean_K, scale)),
        BlendMember("lean", (scale * mean_K).expand_as(logits_NFK), LinearChange.of_bias(scale * mean_K)),
    ]


def _regress(
    states_NE: Tensor, folds: Folds, offsets: Tensor, line: Tensor | None
) -> tuple[BlendMember, float]:
    """Each coordinate gets the same spread, since a few are far larger than the rest."""
    spreads_E = states_NE[folds.is_training_N].std(0, correction=0)
    spreads_E = spreads_E + 0.1 * spreads_E.median() + 1e-6
    inputs = DenseInputs(states_NE / spreads_E, folds.is_training_N)
    offsets_NK = offsets.expand(len(states_NE), -1)
    problem = Problem(inputs, folds.targets, folds.training_NF, offsets_NK, line)
    solution, penalty = solve_at_best_penalty(problem, folds)
    change = inputs.as_change(solution.weights_DFK[:, -1])
    change = change._replace(vectors_DK=change.vectors_DK / spreads_E[:, None])
    return BlendMember("states", solution.logits_NFK - offsets_NK[:, None], change), penalty


def fit_probe(states: Mapping[int, Tensor], own_NK: Tensor, folds: Folds, is_scale: bool) -> FittedProbe:
    """Chooses among the layers' states, and leaves the model's own answer out if that loses nothing."""
    line = draw_line(own_NK.shape[1]) if is_scale else None
    biases = fit_biases(folds, line)
    own = _split_own(own_NK, folds, biases[0])
    with_own = {}
    alone = {}
    for layer, states_NE in states.items():
        member, penalty = _regress(states_NE.float(), folds, biases[0].change.bias_K, line)
        with_own[layer] = summarise(mix([*own, member, *biases], folds, _USUAL), folds, penalty)
        alone[layer] = summarise(mix([member, *biases], folds, _USUAL_ALONE), folds, penalty)

    def choose(blends: Mapping[int, Blended]) -> FittedProbe:
        layer = min(blends, key=lambda layer: float(folds.judge(blends[layer].held_out_logits).sum()))
        return FittedProbe(layer, blends[layer])

    deep, shallow = choose(with_own), choose(alone)
    start = summarise(mix([*own, *biases], folds, _USUAL_OWN), folds, 0)
    at_start, if_deep, if_shallow = (
        folds.judge(blended.held_out_logits) for blended in (start, deep.blended, shallow.blended)
    )
    can_stop_early = is_clearly_less(if_shallow, at_start, 2) and not is_clearly_less(if_deep, if_shallow)
    return shallow if can_stop_early and folds.judging.count_nonzero() >= MIN_ROWS_TO_STOP_EARLY else deep


def continue_probe(states_NE: Tensor, present_NK: Tensor, folds: Folds, is_scale: bool) -> Blended:
    """Fits what to add to a probe's present logits."""
    line = draw_line(present_NK.shape[1]) if is_scale else None
    member, penalty = _regress(states_NE.float(), folds, present_NK, line)
    return summarise(mix([member], folds, _USUAL, present_NK), folds, penalty)
