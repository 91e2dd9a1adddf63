"""Binding costs and promises to questions, and what acting on them costs on labelled records.

Shapes: N questions, K outcomes in sorted order, A actions.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from branchwise.contract.costs import ActionPolicy, Costs
from branchwise.contract.hashing import content_key
from branchwise.contract.promises import Promise, Promises
from branchwise.contract.records import LabelledQuestion, Record
from branchwise.contract.schema import validated
from branchwise.contract.trained import MAX_FORMS, get_wording, menu_likeness
from branchwise.decision.questions import KnownQuestions
from branchwise.errors import InputError, error_prefix, suggest
from branchwise.formats.manifest import Manifest
from branchwise.quality.metrics import bootstrap_mean
from branchwise.quality.predictions import Prediction, group_by
from branchwise.quality.results import CostSweep

_SWEEP = np.linspace(0, 1, 101).round(2)

logger = logging.getLogger(__name__)


def bind(
    costs: Mapping[str, Costs | None], records: Iterable[Record], earlier: Sequence[ActionPolicy] = ()
) -> list[ActionPolicy]:
    """Returns a policy for each of `costs`, by the ids in `records`.

    Earlier policies stay, unless replaced or given None.
    """
    asked: dict[str, dict[str, LabelledQuestion]] = defaultdict(dict)
    for record in records:
        for name, question in record.questions.items():
            wordings = asked[name]
            if len(wordings) <= MAX_FORMS and name in costs:
                wordings.setdefault(content_key(question), question)
    policies: dict[str, ActionPolicy] = {}
    kept = {content_key(policy.question): policy for policy in earlier}
    for name, question_costs in costs.items():
        if name not in asked:
            raise InputError(f"costs: the records have no question {name!r}. {suggest(name, asked)}")
        if len(asked[name]) > MAX_FORMS:
            raise InputError(
                f"costs.{name}: it differs from record to record, so no costs can be bound to it."
            )
        for key, question in asked[name].items():
            if question_costs is None:
                kept = {
                    kept_key: policy for kept_key, policy in kept.items() if not _is_for(policy, question)
                }
                continue
            if key in policies and policies[key].costs != question_costs:
                raise InputError(f"costs: {policies[key].name!r} and {name!r} are one question. Keep one.")
            content = question.model_dump(include={"type", "instructions", "criteria"})
            with error_prefix(f"costs.{name}"):
                policies[key] = validated(
                    ActionPolicy, {"name": name, "question": content, "costs": question_costs}
                )
            for other_key, other in kept.items():  # or a subset might get an earlier menu's old costs
                if _is_for(other, question):
                    kept[other_key] = policies[key].carry_over(other.question) or other
    return list((kept | policies).values())


def bind_promises(
    given: Promises, records: Sequence[Record], earlier: Sequence[ActionPolicy], priced: Collection[str]
) -> tuple[list[ActionPolicy], list[str]]:
    """Returns the policies with these targets beside their earlier ones, and the ids that were given any.

    The error rate is for every question but the `priced`.
    """
    forms = defaultdict(set)
    for record in records:
        for name, question in record.questions.items():
            forms[name].add(content_key(question))
    targets: dict[str, list[tuple[Any, str | None, Any]]] = defaultdict(list)
    for name in forms if given.error_rate else ():
        if len(forms[name]) > MAX_FORMS:
            logger.warning("Warning: %r differs from record to record, so it gets no threshold.", name)
        elif name not in priced:
            targets[name].append(("error_rate", None, given.error_rate))
    for kind, by_question in (("min_recall", given.min_recall), ("min_precision", given.min_precision)):
        for name, rates in by_question.items():
            if name not in forms:
                raise InputError(f"{kind}: the records have no question {name!r}. {suggest(name, forms)}")
            if name in priced:
                raise InputError(f"{kind}: {name!r} is given costs too, and only one can choose its action.")
            targets[name] += [(kind, answer, rate) for answer, rate in rates.items()]
    policies = bind(dict.fromkeys(targets, Costs(error=1, review=0)), records, earlier)
    for name, wanted in targets.items():
        own = [index for index, policy in enumerate(policies) if policy.name == name]
        if not own:
            raise InputError(f"{name!r} is the same question as another that has a promise. Keep one.")
        policy = policies[own[-1]]
        before = [each for each in earlier if each.name == name or each.question == policy.question][-1:]
        if before and not before[0].promises:
            logger.warning("Warning: the promise takes the place of the costs that %r had.", name)
        kept = (promise for each in before for promise in each.promises if not promise.is_implied)
        promises = {(promise.kind, promise.answer): promise.unfitted() for promise in kept}
        for kind, spelling, rate in wanted:
            answer = spelling and policy.find_outcome(spelling)
            if spelling is not None and not answer:
                mend = suggest(spelling, policy.question.outcomes)
                raise InputError(f"{kind}: {spelling!r} is not an answer to {name!r}. {mend}")
            promises[kind, answer] = Promise(kind=kind, answer=answer, rate=rate, confidence=given.confidence)
        for index in own:
            policies[index] = policies[index].with_promises(list(promises.values()))
    return policies, list(targets)


def _is_for(policy: ActionPolicy, question: LabelledQuestion) -> bool:
    known = policy.question
    is_worded_alike = known.type == question.type and get_wording(known) == get_wording(question)
    return is_worded_alike and menu_likeness(known, question) > 0


def bands(policy: ActionPolicy) -> list[dict[str, Any]]:
    """For a question with two answers, returns the action from each probability of the second one upward."""
    first_A, second_A = policy.matrix.T
    slopes_A = second_A - first_A
    edges = {0.0, 1.0}
    for a, b in combinations(range(len(slopes_A)), 2):
        if slopes_A[a] == slopes_A[b]:
            continue
        crossing = (first_A[b] - first_A[a]) / (slopes_A[a] - slopes_A[b])
        if 0 < crossing < 1:
            edges.add(round(float(crossing), 12))
    action_bands: list[dict[str, Any]] = []
    for low, high in pairwise(sorted(edges)):
        action = policy.actions[int((first_A + slopes_A * (low + high) / 2).argmin())]
        if not action_bands or action_bands[-1]["action"] != action:
            action_bands.append({"from": low, "action": action})
    return action_bands


def _sweep(policy: ActionPolicy, predictions: Sequence[Prediction], manifest: Manifest) -> CostSweep:
    p_NK = np.empty((len(predictions), policy.matrix.shape[1]))
    truths = []
    for row, prediction in enumerate(predictions):
        outcomes = prediction.question.outcomes
        order = sorted(range(len(outcomes)), key=outcomes.__getitem__)
        p_NK[row] = np.exp(prediction.log_probabilities(manifest.temperatures))[order]
        truths.append(order.index(prediction.gold))
    rows = np.arange(len(predictions))
    automatic_AK = policy.matrix[: len(policy.table)]
    expected_NA = p_NK @ policy.matrix.T
    paid_NA = policy.matrix.T[truths]
    chosen_N = policy.choose(p_NK)
    paid_N = paid_NA[rows, chosen_N]
    groups_N = np.array([prediction.group for prediction in predictions])
    result = CostSweep(
        question=policy.name,
        promised=bool(policy.promises),
        questions=len(predictions),
        cost=float(paid_N.mean()),
        interval=bootstrap_mean(paid_N, groups_N),
        expected_cost=float(expected_NA[rows, chosen_N].mean()),
        top_answer_cost=float(paid_NA[rows, automatic_AK.argmin(0)[p_NK.argmax(1)]].mean()),
        best_constant_cost=float(paid_NA.mean(0).min()),
        actions={
            policy.actions[action]: float((chosen_N == action).mean()) for action in np.unique(chosen_N)
        },
    )
    if p_NK.shape[1] == 2 and not any(promise.answer for promise in policy.promises):
        below, above = automatic_AK.argmin(0)
        result.probability_of = max(policy.question.outcomes)
        result.bands = bands(policy)
        result.threshold = result.bands[1]["from"] if len(result.bands) == 2 else None
        result.threshold_sweep = [
            [threshold, float(np.where(p_NK[:, 1] > threshold, paid_NA[:, above], paid_NA[:, below]).mean())]
            for threshold in _SWEEP.tolist()
        ]
    counts = np.unique((_SWEEP * len(predictions)).round().astype(int)).tolist()
    if policy.costs.review is None:
        safest_first = paid_N[expected_NA.min(1).argsort()].cumsum()
        result.coverage_sweep = [
            [count / len(predictions), float(safest_first[count - 1] / count)] for count in counts if count
        ]
    else:
        # The decisions that are expected to cost most are the first to be reviewed.
        unaided_NA = expected_NA[:, :-1]
        riskiest_first = (-unaided_NA.min(1)).argsort()
        savings = (paid_NA[rows, unaided_NA.argmin(1)] - policy.costs.review)[riskiest_first]
        costs = policy.costs.review + (savings.sum() - np.append(0, savings.cumsum())) / len(predictions)
        result.review_sweep = [[count / len(predictions), float(costs[count])] for count in counts]
    return result


def sweep(predictions: Sequence[Prediction], manifest: Manifest) -> list[CostSweep]:
    """Returns what acting costs on each question with costs. If its menu varies, on its commonest menus."""
    if not manifest.policies:
        return []
    matching = group_by(predictions, lambda prediction: content_key(prediction.question))
    known = KnownQuestions(manifest)
    by_name = defaultdict(list)
    for asked in sorted(matching, key=len, reverse=True):
        if policy := known.standing(asked[0].question).policy:
            by_name[policy.name].append((policy, asked))
    names = dict.fromkeys(policy.name for policy in manifest.policies)
    return [_sweep(*pair, manifest) for name in names for pair in by_name[name][:MAX_FORMS]]
