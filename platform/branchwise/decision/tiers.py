"""Which questions go to the larger model, and how its answers join the small one's. It imports no torch."""

from collections.abc import Mapping, Sequence

from branchwise.contract.answers import (
    Answer,
    EscalationReason,
    QuestionWarning,
    Response,
    StateWarning,
    probabilities_of,
    top_of,
)
from branchwise.contract.costs import REVIEW
from branchwise.contract.requests import Question, Request
from branchwise.decision.questions import KnownQuestions
from branchwise.formats.manifest import Manifest

Reasons = Mapping[str, EscalationReason]
"""Why each of a request's questions is escalated, by its id. Those that are not are left out."""


def doubts(manifest: Manifest, warnings: Sequence[StateWarning], top: str) -> Sequence[StateWarning]:
    """Returns the warnings that speak against an answer. `off_topic` only confirms "out of scope"."""
    if warnings and manifest.topics and top in manifest.topics.out_of_scope:
        return [warning for warning in warnings if warning.type != "off_topic"]
    return warnings


def reason_for(
    state_doubts: Sequence[StateWarning], warnings: Sequence[QuestionWarning], top: float, below: float
) -> EscalationReason | None:
    if any(warning.type in ("untrained_question", "untrained_option") for warning in warnings):
        return "untrained"
    if state_doubts:
        return "off_topic" if any(doubt.type == "off_topic" for doubt in state_doubts) else "unfamiliar"
    return "unsure" if top < below else None


def reasons_in(manifest: Manifest, response: Response) -> Reasons:
    if not manifest.escalation:
        return {}
    reasons = {}
    for name, answer in response.answers.items():
        outcome, top = top_of(answer)
        state_doubts = doubts(manifest, response.x_warnings, outcome)
        if reason := reason_for(state_doubts, answer.x_warnings, top, manifest.escalation.below):
            reasons[name] = reason
    return reasons


def handed_up(request: Request, reasons: Reasons) -> Request:
    return request.model_copy(update={"questions": {name: request.questions[name] for name in reasons}})


def _priced(question: Question, answer: Answer, known: KnownQuestions, is_doubted: bool, own: Answer) -> None:
    """Gives the larger model's answer its action. The costs are the small version's, if it has any."""
    if policy := known.standing(question).policy:
        chances = list(probabilities_of(answer).values())
        answer.x_action = REVIEW if is_doubted else policy.cheapest(question.outcomes, chances)
        answer.x_warnings = [warning for warning in answer.x_warnings if warning.type != "costs_lost"]
    elif answer.x_action is None:
        answer.x_action = own.x_action
        answer.x_warnings += [warning for warning in own.x_warnings if warning.type == "costs_lost"]
    elif is_doubted:
        answer.x_action = REVIEW


def join(
    manifest: Manifest,
    known: KnownQuestions,
    request: Request,
    response: Response,
    reasons: Reasons,
    larger: Response,
) -> None:
    """Puts the larger model's answers into the small one's response.

    The larger one's guard decides only its own answers' actions: whether it was asked depends on the
    siblings, so its warnings cannot be the state's.
    """
    for name, reason in reasons.items():
        answer = larger.answers[name]
        is_doubted = bool(doubts(manifest, [*response.x_warnings, *larger.x_warnings], top_of(answer)[0]))
        _priced(request.questions[name], answer, known, is_doubted, response.answers[name])
        answer.x_model = larger.model
        answer.x_escalated = reason
        response.answers[name] = answer


def fall_back(response: Response, reasons: Reasons, cause: str) -> None:
    """Marks the answers that the larger model should have given, and did not."""
    message = f"The larger model did not answer, so this is the small one's answer. {cause}"
    for name in reasons:
        answer = response.answers[name]
        answer.x_warnings = [*answer.x_warnings, QuestionWarning(type="escalation_failed", message=message)]
        answer.x_action = REVIEW
