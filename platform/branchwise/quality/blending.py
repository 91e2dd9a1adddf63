"""Blending a question's members, with weights that their out-of-fold logits choose.

Shapes: N rows, A those that a fold holds out, K outcomes, F folds, M members.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from branchwise.model.linear import LinearChange
from branchwise.quality.members import BlendMember, MemberFit, Rows
from branchwise.quality.regression import MAX_ITERATIONS, USUAL_PENALTY, Folds, is_clearly_less
from branchwise.quality.self_training import fit_self_taught

# The weights where few rows can judge. Any other member then has none.
_USUAL = {"last layer": 0.6, "layers": 0.3, "words": 0.45, "columns": 1.0}
_USUAL_SELF_TAUGHT = {"self-taught last layer": 0.7, "self-taught words": 0.4, "columns": 1.0}
_USUAL_CONTINUED = {"last layer": 0.7, "words": 0.3, "columns": 0.3}
_USUAL_WORDS = {"words": 0.8, "meanings": 0.6, "columns": 1.0}
_USUAL_KEYWORDS = {"keywords": 1.0, "columns": 1.0}
# Only keywords answer alike at any length, so on long texts they go alone if that loses so few nats.
MAX_KEYWORDS_LOSS = 0.01
# The pull towards those weights is this over the number of rows that judge, for each outcome.
_PULL = 30.0
# Past this many outcomes it grows faster, since holding out an outcome's few rows misleads the weights.
_MANY_OUTCOMES = 8
# Below this, it is left out, and so costs nothing in use.
MIN_WEIGHT = 0.02
# A Score's levels leave their line only if that gains this many standard errors.
MIN_EVIDENCE_FOR_FREE_LEVELS = 3
_NEWTON_STEPS = 25


@dataclass(frozen=True)
class Blended:
    """A question's fit, and how fits like it answered rows that they had not seen."""

    change: LinearChange
    weights: dict[str, float]
    penalty: float
    """The last layer's."""
    loss: float
    """The mean over the training rows, without the penalty."""
    held_out_rows: list[int]
    held_out_logits: Tensor
    """A row for each. One tensor, since every view of it would be pickled with all its storage."""


def _weigh(
    logits_AKM: Tensor, offsets_AK: Tensor, folds: Folds, judging_A: Tensor, usual_M: Tensor
) -> Tensor:
    """Returns the weights of least held-out loss, none of them negative, by Newton's method."""
    if not judging_A.any():
        return usual_M
    outcomes = logits_AKM.shape[1]
    pull = _PULL * outcomes * max(1, outcomes / _MANY_OUTCOMES) / float(judging_A.count_nonzero())
    targets = folds.answered_targets

    def measure(weights_M: Tensor) -> tuple[float, Tensor]:
        log_p_A1K = (offsets_AK + logits_AKM @ weights_M).log_softmax(1)[:, None]
        loss = judging_A.double() @ targets.losses(log_p_A1K)[:, 0].double()
        return float(loss + pull / 2 * (weights_M - usual_M).square().sum()), log_p_A1K

    weights_M = usual_M
    loss, log_p_A1K = measure(weights_M)
    for _ in range(_NEWTON_STEPS):
        by_logit_AK = judging_A[:, None] * targets.gradients(log_p_A1K)[:, 0]
        gradient_M = by_logit_AK.flatten() @ logits_AKM.flatten(0, 1) + pull * (weights_M - usual_M)
        p_AK1 = log_p_A1K[:, 0, :, None].exp()
        centred = (logits_AKM - (p_AK1 * logits_AKM).sum(1, keepdim=True)) * (
            judging_A[:, None, None] * p_AK1
        ).sqrt()
        free = ((weights_M > 0) | (gradient_M < 0)).nonzero()[:, 0]
        columns = centred.flatten(0, 1)[:, free]
        hessian = (columns.T @ columns).double() + pull * torch.eye(len(free))
        step_M = torch.zeros_like(weights_M)
        step_M[free] = -torch.linalg.solve(hessian, gradient_M[free].double()).float()
        for halvings in range(12):
            tried_M = (weights_M + step_M / 2**halvings).clamp(min=0)
            new_loss, log_p_A1K = measure(tried_M)
            if new_loss < loss:
                break
        if new_loss > loss - 1e-4:
            break
        weights_M, loss = tried_M, new_loss
    return weights_M


@dataclass(frozen=True)
class Mixture:
    """Members with their weights, and held-out rows' logits under weights that their fold did not choose."""

    terms: list[tuple[float, BlendMember]]
    held_out_AK: Tensor


def _mix(members: Sequence[BlendMember], fit: MemberFit, usual: dict[str, float]) -> Mixture:
    return mix(members, fit.folds, usual, fit.prior_NK if fit.start == "continued" else None)


def mix(
    members: Sequence[BlendMember], folds: Folds, usual: dict[str, float], kept_NK: Tensor | None = None
) -> Mixture:
    """`kept_NK` are logits that stay whole, since these rows may say nothing about much that they hold."""
    terms = []
    offsets_AK = torch.zeros_like(members[0].logits_NFK[folds.answered, 0])
    if kept_NK is not None:
        terms.append((1.0, _keep_prior(kept_NK, folds)))
        offsets_AK = kept_NK[folds.answered]
        members = [
            BlendMember(name, logits_NFK - change.scale * kept_NK[:, None], change._replace(scale=0.0))
            for name, logits_NFK, change in members
        ]
    logits_AKM = torch.stack([folds.take_held_out(member.logits_NFK) for member in members], 2)
    usual_M = torch.tensor([usual.get(member.name, 0.0) for member in members])
    weights_M = _weigh(logits_AKM, offsets_AK, folds, folds.judging, usual_M)
    weights_M = weights_M * (weights_M >= MIN_WEIGHT)
    terms += [term for term in zip(weights_M.tolist(), members, strict=True) if term[0]]
    held_out_AK = logits_AKM @ weights_M
    ids_A = folds.ids_N[folds.answered]
    for fold in ids_A.unique() if len(ids_A.unique()) > 1 else ():
        is_own_A = ids_A == fold
        others_M = _weigh(logits_AKM, offsets_AK, folds, folds.judging * ~is_own_A, usual_M)
        held_out_AK[is_own_A] = logits_AKM[is_own_A] @ others_M
    return Mixture(terms or [(0.0, members[0])], offsets_AK + held_out_AK)


def _keep_prior(prior_NK: Tensor, folds: Folds) -> BlendMember:
    logits_NFK = prior_NK[:, None].expand(-1, folds.training_NF.shape[1], -1)
    return BlendMember(
        "as it was", logits_NFK, LinearChange.of_bias(torch.zeros(logits_NFK.shape[2]), scale=1.0)
    )


def fit_biases(folds: Folds, line: Tensor | None) -> list[BlendMember]:
    """Returns members that read no state: the answers' frequencies, and a Score's lean to its middle."""
    counts_FK = folds.training_NF.T @ folds.targets.right[:, 0] + 1
    biases = {"frequencies": counts_FK.log()}
    if line is not None:
        biases["middle"] = (-len(line.T) * line.square()).expand_as(counts_FK)
    return [
        BlendMember(name, bias_FK.expand(len(folds.ids_N), -1, -1), LinearChange.of_bias(bias_FK[-1]))
        for name, bias_FK in biases.items()
    ]


def draw_line(num_levels: int) -> Tensor:
    """Returns (1, K): the one direction in which a Score's logits favour its higher levels."""
    line = torch.arange(num_levels)[None] - (num_levels - 1) / 2
    return line / line.norm()


def summarise(mixture: Mixture, folds: Folds, penalty: float, level: float = 0.0) -> Blended:
    terms = mixture.terms
    logits_N1K = torch.stack([weight * member.logits_NFK[:, -1:] for weight, member in terms]).sum(0)
    training_N = folds.training_NF[:, -1]
    return Blended(
        LinearChange.add_up([(weight, member.change) for weight, member in terms])._replace(level=level),
        {member.name: weight for weight, member in terms},
        penalty,
        float(training_N @ folds.targets.losses(logits_N1K.log_softmax(2))[:, 0] / training_N.sum()),
        folds.answered.tolist(),
        mixture.held_out_AK,
    )


def fit_last_layer(fit: MemberFit) -> Blended:
    """Fits a head that reads nothing else, as a stage does that others are to train further."""
    member, penalty = fit.fit_last_layer(MAX_ITERATIONS)
    return summarise(Mixture([(1.0, member)], fit.folds.take_held_out(member.logits_NFK)), fit.folds, penalty)


def fit_words(fit: MemberFit, others: Sequence[BlendMember]) -> Blended:
    """Blends the members that need no backbone, and those others. The rows' vectors must have no width."""
    members = [*fit.fit_others(), *others, *fit_biases(fit.folds, fit.basis)]
    return summarise(_mix(members, fit, _USUAL_WORDS), fit.folds, USUAL_PENALTY)


def fit_blend(fit: MemberFit, wider: tuple[Rows, Tensor] | None = None) -> Blended:
    """Fits every member, and blends them. `wider` has the rows and their prior, with unlabelled ones."""
    folds = fit.folds
    last, penalty = fit.fit_last_layer()
    members = [last, *fit.fit_others(), *fit_biases(fit.folds, fit.basis)]
    usual = _USUAL_CONTINUED if fit.start == "continued" else _USUAL
    if fit.start == "tuned":
        members.append(_keep_prior(fit.prior_NK, folds))
    if wider and fit.rows.mean_length:
        members += fit_self_taught(fit, *wider)
        usual = _USUAL_SELF_TAUGHT
    if fit.basis is not None and fit.start != "continued":
        usual = usual | {"frequencies": 1.0}
    mixture = _mix(members, fit, usual)

    if fit.basis is not None and folds.judging.any():
        free = replace(fit, basis=None).fit_others()
        members += [one._replace(name=f"{one.name}, level by level") for one in free]
        freer = _mix(members, fit, usual)
        losses, others = folds.judge(freer.held_out_AK), folds.judge(mixture.held_out_AK)
        if is_clearly_less(losses, others, MIN_EVIDENCE_FOR_FREE_LEVELS):
            mixture = freer
    has_keywords = any(one.name == "keywords" and len(one.change.hashes_F) for one in members)
    if has_keywords and fit.rows.are_long and folds.judging.any():
        kept = [one for one in members if one.name.startswith((*_USUAL_KEYWORDS, "frequencies", "middle"))]
        alone = _mix(kept, fit, _USUAL_KEYWORDS)
        lost = (folds.judge(alone.held_out_AK) - folds.judge(mixture.held_out_AK)).sum()
        mixture = alone if lost <= MAX_KEYWORDS_LOSS * folds.judging.sum() else mixture
    # A blend's logits spread further than one member's, and would outbid any option that is added later.
    level = _measure_lead(folds.take_held_out(last.logits_NFK)) - _measure_lead(mixture.held_out_AK)
    return summarise(mixture, folds, penalty, level)


def _measure_lead(logits_AK: Tensor) -> float:
    """Returns how far the two best answers stand above the mean, on average."""
    centred_AK = logits_AK - logits_AK.mean(1, keepdim=True)
    return float(centred_AK.sort().values[:, -2:].mean().nan_to_num())
