"""What a candidate would have cost on logged traffic, where often only the action taken was checked.

Shapes: K a question's answers, N questions.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from branchwise.contract.costs import ActionPolicy
from branchwise.contract.hashing import content_hash
from branchwise.errors import InputError
from branchwise.formats.decision_log import LoggedAnswer
from branchwise.lifecycle.predictor import Predictor
from branchwise.lifecycle.records import unseen
from branchwise.lifecycle.resolve import ResolvedModel
from branchwise.quality.bootstrap import intervals
from branchwise.quality.metrics import mean_of
from branchwise_pipelines.feedback import CostEstimate, drift
from branchwise_pipelines.feedback.matching import Case, KnownOutcome, is_rare

FIGURES = ("cost", "logged_cost", "difference")


def _costs(policy: ActionPolicy | None, outcomes: list[str], p_K: Sequence[float]) -> np.ndarray:
    """Under each true answer, of the action that `p_K` leads to. With no costs, an error is 1."""
    if policy is None:
        return 1.0 - np.eye(1, len(outcomes), int(np.argmax(p_K)))[0]
    row = policy.matrix[policy.actions.index(policy.cheapest(outcomes, p_K))]
    return row[np.argsort(sorted(range(len(outcomes)), key=outcomes.__getitem__))]


def bounded_cost(
    costs_K: np.ndarray, p_K: np.ndarray, answer: LoggedAnswer, known: KnownOutcome
) -> list[float]:
    """The estimate, and the least and the most that it could be. They are right on average, not row by row.

    For answers that could have been tried it is doubly robust, with `p_K` as the model of the outcome. The
    log cannot tell the others apart: the estimate shares their chance as the logged version did, so that no
    candidate marks its own work. The bounds assume nothing.
    """
    outcomes = answer.question.outcomes
    if known.label is not None:
        return [costs_K[outcomes.index(known.label)]] * 3
    assert answer.acted_on is not None
    taken = outcomes.index(answer.acted_on)
    tried_K = np.array([name in answer.propensities or name == answer.acted_on for name in outcomes])
    truth_K = p_K * tried_K
    truth_K[taken] += (bool(known.was_right) - p_K[taken]) / answer.propensities[answer.action]
    # Where all could be tried the rest is 0 on average, and the commonest cost gives the least noise.
    untried = costs_K[~tried_K] if not tried_K.all() else np.median(costs_K, keepdims=True)
    likely = np.average(
        untried, weights=None if tried_K.all() else np.array(answer.probabilities)[~tried_K] + 1e-12
    )
    return [truth_K @ costs_K + (1 - truth_K.sum()) * own for own in (likely, untried.min(), untried.max())]


def unbiased(told: Sequence[tuple[LoggedAnswer, KnownOutcome]]) -> list[KnownOutcome]:
    """Weighing by propensity needs the kind of outcome not to depend on whether the action was right."""
    labelled, partial = (
        [
            known.confirms(answer)
            for answer, known in told
            if answer.acted_on is not None and (known.label is None) == is_partial
        ]
        for is_partial in (False, True)
    )
    if all(partial) and not all(labelled):  # every mistake has its label, so every answer is known
        return [KnownOutcome(answer.acted_on) if known.label is None else known for answer, known in told]
    if not drift.has_drifted(*([sum(own), len(own) - sum(own)] for own in (labelled, partial))):
        return [known for _, known in told]
    return [
        KnownOutcome(was_right=k.confirms(answer)) if len(answer.propensities) > 1 else k
        for answer, k in told
    ]


class _Asked(NamedTuple):
    answer: LoggedAnswer
    known: KnownOutcome
    policy: ActionPolicy | None
    p_K: np.ndarray
    group: int

    def figures(self, known: KnownOutcome) -> list[list[float]]:
        outcomes = self.answer.question.outcomes
        own_K, logged_K = (
            _costs(self.policy, outcomes, list(p)) for p in (self.p_K, self.answer.probabilities)
        )
        return [bounded_cost(c, self.p_K, self.answer, known) for c in (own_K, logged_K, own_K - logged_K)]


def _summary(rows: Sequence[_Asked]) -> dict[str, Any]:
    groups_N = np.array([row.group for row in rows])
    told = unbiased([(row.answer, row.known) for row in rows])
    values = np.array([row.figures(known) for row, known in zip(rows, told, strict=True)])
    columns = {f"{name} {end}": values[:, n, end] for n, name in enumerate(FIGURES) for end in (1, 2)}
    ends = intervals(lambda weights: {key: mean_of(own, weights) for key, own in columns.items()}, groups_N)
    return {
        "decisions": len(rows),
        **dict(zip(FIGURES, values[:, :, 0].mean(0).tolist(), strict=True)),
        "intervals": {name: [ends[f"{name} 1"][0], ends[f"{name} 2"][1]] for name in FIGURES if ends},
    }


def estimate(candidate: ResolvedModel, cases: Sequence[Case], predictor: Predictor) -> CostEstimate:
    """Both it and the logged probabilities act by the candidate's costs, with no guard and no exploration."""
    records = [(case.decision.request_id, case.record()) for case in cases]
    if not (new := unseen(records, candidate.trained_states())):
        why = "It has trained on all the decisions" if cases else "There are no decisions"
        raise InputError(f"{why} that have outcomes. Wait for more, or widen --since and --until.")
    by_id = {case.decision.request_id: case for case in cases}
    groups = defaultdict(list)
    policies = {content_hash(policy.question): policy for policy in candidate.manifest.policies}
    for prediction in predictor.predict(candidate, new):
        case = by_id[prediction.place]
        name = prediction.question_id
        answer = case.decision.answers[name]
        log_p = prediction.log_probabilities(candidate.manifest.temperatures)
        policy = policies.get(answer.content_hash) or candidate.questions.standing(answer.question).policy
        if policy and set(policy.question.outcomes) != set(answer.question.outcomes):  # they were redacted
            policy = None
        asked = _Asked(answer, case.known[name], policy, np.exp(log_p), prediction.group)
        groups[policy.name if policy else name, policy is not None].append(asked)
    for key in [key for key, rows in groups.items() if is_rare(len(rows), len(groups))]:
        rows = groups.pop(key)
        groups["(other)", key[1]] += rows
    questions = [
        {"question": name, "has_costs": has_costs} | _summary(rows)
        for (name, has_costs), rows in sorted(groups.items())
    ]
    return CostEstimate(model=candidate.uri, trained_on=len(records) - len(new), questions=questions)
