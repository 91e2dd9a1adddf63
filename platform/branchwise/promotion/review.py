"""Gathering the evidence on a model: its answers, its checks, and the champion's answers."""

import logging
from dataclasses import dataclass, field
from typing import Any

from branchwise import assessment
from branchwise.assessment import Assessor
from branchwise.contract.costs import content_key
from branchwise.errors import BranchwiseError
from branchwise.evaluation.prediction import Placed, Prediction
from branchwise.locate import Located
from branchwise.promotion import rules
from branchwise.promotion.policy import Policy
from branchwise.promotion.rules import Difference, Rule

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Champion:
    uri: str
    model: Located | None
    records: Placed = ()
    fault: str | None = None
    """Why there is no `model`."""


@dataclass
class Review:
    model: Located
    predictions: list[Prediction]
    checks: dict[str, Any]
    rules: list[Rule]
    champion: str | None = None
    differences: list[Difference] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def failed(self) -> list[Rule]:
        return [rule for rule in self.rules if not rule.passed]


def _with_the_champions(records: Placed, theirs: Placed) -> Placed:
    """So that a task which only the champion trained on is compared too. Where both ask, ours stands."""
    known = {
        (record.state_hash(), content_key(q)) for _, record in records for q in record.questions.values()
    }
    more = []
    for place, record in theirs:
        state = record.state_hash()
        if new := {name: q for name, q in record.questions.items() if (state, content_key(q)) not in known}:
            more.append((place, record.model_copy(update={"questions": new})))
    return [*records, *more]


def _judge_costs(result: Review, champion: Located, policy: Policy) -> None:
    """Callers who act on `x_action` would otherwise lose it with the promotion."""
    model = result.model
    asked = [known.question for known in champion.manifest.policies] + list(model.questions.by_id.values())
    lost = dict.fromkeys(
        repr(theirs.name)
        for question in asked
        if (theirs := champion.questions.standing(question).policy)
        and not model.questions.standing(question).policy
    )
    detail = (
        f"The champion has costs for {', '.join(lost)}, and it has none: x_action would go. Add them with "
        "`branchwise thresholds`."
    )
    if policy.keeps_costs and champion.manifest.policies:
        result.rules.append(Rule("keeps_costs", not lost, detail if lost else "It has all the champion's."))
    elif lost:
        result.notes.append(detail)


def review(
    model: Located,
    records: Placed,
    policy: Policy,
    champion: Champion | None,
    assessor: Assessor,
    answered: list[Prediction] | None = None,
) -> Review:
    """`answered` are the model's predictions for `records`, if it has made them already."""
    seen = model.trained_states()
    if answered is None:
        answered = assessor.predict(model, assessment.unseen(records, seen))
    predictions = [prediction for prediction in answered if prediction.record.state_hash() not in seen]
    checks = assessor.checks(model, records)
    result = Review(
        model, predictions, checks, list(rules.own_rules(model.manifest, predictions, checks, policy))
    )
    if champion is None:
        result.notes.append("No other version holds the alias, so there is no comparison.")
        return result

    result.champion = champion.uri
    try:
        if champion.model is None:
            raise BranchwiseError(champion.fault)
        _judge_costs(result, champion.model, policy)
        logger.info("Comparing it with %s", champion.uri)
        pooled, seen = _with_the_champions(records, champion.records), seen | champion.model.trained_states()
        if not (shared := assessment.unseen(pooled, seen)):
            raise BranchwiseError("There are no records that neither trained on. Give --data.")
        own = [prediction for prediction in predictions if prediction.record.state_hash() not in seen]
        own += assessor.predict(model, assessment.unseen(pooled[len(records) :], seen))
        theirs = assessor.predict(champion.model, shared)
    except BranchwiseError as error:
        result.rules.append(Rule("champion", False, f"It cannot be compared with {champion.uri}. {error}"))
        return result
    result.differences = rules.compare((own, model.manifest), (theirs, champion.model.manifest), policy)
    for difference in result.differences:
        result.rules.append(rule := difference.rule(policy))
        if rule.passed and difference.finding == "unsure":
            result.notes.append(f"{rule.name} passes unproven: {rule.detail}")
    lost = {record.task for _, record in pooled} - {record.task for _, record in shared}
    is_judged = policy.per_task.accuracy is not None or policy.per_task.nll is not None
    for task in sorted(lost):
        why = "One of the two trained on all its records, so it cannot be compared."
        if is_judged and any(record.task == task for _, record in champion.records):
            result.rules.append(Rule(f"per_task of {task!r}", False, f"{why} Give --data."))
        else:
            result.notes.append(f"The task {task!r} is left out. {why}")
    if left_out := len(pooled) - len(shared):
        result.notes.append(f"The comparison leaves out {left_out:,} records that one of the two trained on.")
    return result
