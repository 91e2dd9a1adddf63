"""What a candidate would have cost on logged traffic, where often only the action taken was checked.

Shapes: K a question's answers, N questions.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from branchwise.contract.costs import ActionPolicy
from branchwise.contract.hashing import content_hash
from branchwise.errors import InputError
from branchwise.formats.decision_log import LoggedAnswer
from branchwise.lifecycle.predictor import Predictor
from branchwise.lifecycle.records import unseen
from branchwise.loading.resolve import ResolvedModel
from branchwise.quality.bootstrap import intervals
from branchwise.quality.metrics import average
from branchwise_pipelines.decision_log.menus import rename_case
from branchwise_pipelines.decision_log.outcomes import Case, KnownOutcome
from branchwise_pipelines.feedback import CostEstimate, QuestionCost, drift
from branchwise_pipelines.feedback.live import is_rare

FIGURES = ("cost", "logged_cost", "difference")


def _costs(policy: ActionPolicy | None, outcomes: list[str], p_K: Sequence[float]) -> np.ndarray:
    """Returns each true answer's cost for the action that `p_K` leads to. With no costs, an error is 1."""
    if policy is None:
        return 1.0 - np.eye(1, len(outcomes), int(np.argmax(p_K)))[0]
    order_K = sorted(range(len(outcomes)), key=outcomes.__getitem__)
    return policy.matrix[policy.choose(np.take(p_K, [order_K]))[0], np.argsort(order_K)]


def bounded_cost(
    costs_K: np.ndarray, p_K: np.ndarray, answer: LoggedAnswer, known: KnownOutcome
) -> list[float]:
    """Returns the estimate, and the least and the most that it could be. They hold on average, not by row.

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
    if tried_K.all():
        untried = np.median(costs_K, keepdims=True)
        weights = None
    else:
        untried = costs_K[~tried_K]
        weights = np.array(answer.probabilities)[~tried_K] + 1e-12
    likely = np.average(untried, weights=weights)
    return [truth_K @ costs_K + (1 - truth_K.sum()) * cost for cost in (likely, untried.min(), untried.max())]


def unbiased(pairs: Sequence[tuple[LoggedAnswer, KnownOutcome]]) -> list[KnownOutcome]:
    """Returns the outcomes, such that their kind does not depend on whether the action was right.

    Weighing by propensity needs that.
    """
    acted = [(answer, known) for answer, known in pairs if answer.acted_on is not None]
    labelled = [known.confirms(answer) for answer, known in acted if known.label is not None]
    partial = [known.confirms(answer) for answer, known in acted if known.label is None]
    if all(partial) and not all(labelled):  # every mistake has its label, so every answer is known
        return [KnownOutcome(answer.acted_on) if known.label is None else known for answer, known in pairs]
    labelled_counts = [sum(labelled), len(labelled) - sum(labelled)]
    partial_counts = [sum(partial), len(partial) - sum(partial)]
    if not drift.has_drifted(labelled_counts, partial_counts):
        return [known for _, known in pairs]
    return [
        KnownOutcome(was_right=known.confirms(answer)) if len(answer.propensities) > 1 else known
        for answer, known in pairs
    ]


class _Asked(NamedTuple):
    answer: LoggedAnswer
    known: KnownOutcome
    policy: ActionPolicy | None
    p_K: np.ndarray
    group: int

    def figures(self, known: KnownOutcome) -> list[list[float]]:
        outcomes = self.answer.question.outcomes
        candidate_K = _costs(self.policy, outcomes, list(self.p_K))
        logged_K = _costs(self.policy, outcomes, list(self.answer.probabilities))
        costs = (candidate_K, logged_K, candidate_K - logged_K)
        return [bounded_cost(costs_K, self.p_K, self.answer, known) for costs_K in costs]


def _summary(question: str, has_costs: bool, rows: Sequence[_Asked]) -> QuestionCost:
    groups_N = np.array([row.group for row in rows])
    outcomes = unbiased([(row.answer, row.known) for row in rows])
    values = np.array([row.figures(known) for row, known in zip(rows, outcomes, strict=True)])
    columns = {f"{name} {end}": values[:, index, end] for index, name in enumerate(FIGURES) for end in (1, 2)}
    ends = intervals(
        lambda weights: {key: average(column, weights) for key, column in columns.items()}, groups_N
    )
    means = dict(zip(FIGURES, values[:, :, 0].mean(0).tolist(), strict=True))
    spans = {name: [ends[f"{name} 1"][0], ends[f"{name} 2"][1]] for name in FIGURES if ends}
    return QuestionCost(question=question, has_costs=has_costs, decisions=len(rows), intervals=spans, **means)


def estimate(candidate: ResolvedModel, cases: Sequence[Case], predictor: Predictor) -> CostEstimate:
    """Returns the candidate's costs beside those of the logged probabilities.

    Both act by the candidate's costs, with no guard and no exploration.
    """
    renamed = (rename_case(case, candidate.questions.taxonomy) for case in cases)
    cases = [case for case in renamed if case.known]
    records = [(case.decision.request_id, case.record()) for case in cases]
    new = unseen(records, candidate.states_known_to_either())
    if not new:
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
    questions = [_summary(*key, rows) for key, rows in sorted(groups.items())]
    return CostEstimate(model=candidate.uri, trained_on=len(records) - len(new), questions=questions)
