"""Members that also learn from rows with no label, by guessing their answers.

Each fold makes its own guesses, so the rows that it holds out teach it nothing.

Shapes: N labelled rows, W those and then the unlabelled ones, F folds, K outcomes.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.quality.members import BlendMember, MemberFit, Rows
from branchwise.quality.regression import USUAL_PENALTY
from branchwise.quality.solver import Problem, Targets

# Of the last layer and the words, in the first guess.
SHARES = (1.1, 0.5)
GUESS_WEIGHT = 0.3
SMOOTHINGS = 2
ITERATIONS = 20


def fit_self_taught(fit: MemberFit, wider: Rows, prior_WK: Tensor) -> Iterator[BlendMember]:
    """Fits the last layer and the words to the labels, and then to the guesses too."""
    extra = len(prior_WK) - len(fit.prior_NK)
    right_W1K = F.pad(fit.folds.targets.right, (0, 0, 0, 0, 0, extra))
    labelled_WF = F.pad(fit.folds.training_NF, (0, 0, 0, extra))
    layer = Problem(wider.last_layer, Targets(right_W1K), labelled_WF, prior_WK, fit.basis)
    words = replace(layer, inputs=wider.words, offsets_NK=None)
    first, second = (problem.solve(USUAL_PENALTY, ITERATIONS).logits_NFK for problem in (layer, words))

    is_known_WF1 = (labelled_WF > 0)[..., None] & (right_W1K.sum(2, keepdim=True) > 0.999)
    guesses_WFK = right_W1K.where(is_known_WF1, (SHARES[0] * first + SHARES[1] * second).softmax(2))
    for _ in range(SMOOTHINGS):  # near states mostly share an answer
        nearby_WFK = F.embedding_bag(wider.neighbours, guesses_WFK.flatten(1)).view_as(guesses_WFK)
        guesses_WFK = right_W1K.where(is_known_WF1, (guesses_WFK + nearby_WFK) / 2)
    guesses = Targets(right_W1K.where(is_known_WF1, F.normalize(guesses_WFK.square(), p=1, dim=2)))

    weights_WF = torch.cat([fit.folds.training_NF, torch.full((extra, labelled_WF.shape[1]), GUESS_WEIGHT)])
    for name, problem, inputs in (("last layer", layer, wider.last_layer), ("words", words, wider.words)):
        solution = replace(problem, targets=guesses, weights_NF=weights_WF).solve(USUAL_PENALTY, ITERATIONS)
        change = inputs.as_change(solution.weights_DFK[:, -1], scale=float(problem is layer))
        yield BlendMember(f"self-taught {name}", solution.logits_NFK[: len(fit.prior_NK)], change)
