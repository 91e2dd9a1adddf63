"""Settling what is known of each logged answer, from outcomes that come late, twice, or corrected."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from branchwise.contract.json import as_text
from branchwise.contract.records import Record, as_outcome
from branchwise.contract.requests import Choice, Noul, Score
from branchwise.formats.decision_log import Decision, LoggedAnswer, Received, masked
from branchwise_pipelines.tables.mapping.values import TRUTH, label_key

TASK = "live"
FATES = ("used", "duplicate", "replaced", "unmatched")
NO_DECISION = "no such decision: it was not sampled, was dropped, has expired or is not yet written"
NO_QUESTION = "the request had no such question"
NO_ANSWER = "the label is not an answer to the question"
NEEDS_A_LABEL = "the action stood for no one answer, so only a label says what was right"


class KnownOutcome(NamedTuple):
    """What is known of an answer: its true label, or else only whether the action was right."""

    label: str | None = None
    was_right: bool | None = None

    def confirms(self, answer: LoggedAnswer) -> bool:
        """Returns whether the action was right."""
        return bool(self.was_right) if self.label is None else self.label == answer.acted_on


@dataclass(frozen=True)
class Case:
    """A logged decision, with what its outcomes have settled."""

    decision: Decision
    known: dict[str, KnownOutcome]
    """The settled outcomes, by question."""

    def labelled_questions(self) -> dict[str, dict[str, Any]]:
        return {name: _labelled(self.decision.answers[name], known) for name, known in self.known.items()}

    def record(self) -> Record:
        document = {"state": self.decision.state, "questions": self.labelled_questions(), "task": TASK}
        return Record.model_validate(document | {"time": self.decision.time.isoformat()})


def with_outcomes(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case.known]


@dataclass
class OutcomeCounts:
    """How many decisions there were, what became of their outcomes, and which of those matched none."""

    decisions: int = 0
    fates: Counter[str] = field(default_factory=Counter)
    unmatched: list[dict[str, Any]] = field(default_factory=list)

    def add(self, other: "OutcomeCounts") -> None:
        self.decisions += other.decisions
        self.fates.update(other.fates)
        self.unmatched += other.unmatched

    def refuse(self, outcome: Received, reason: str) -> None:
        self.fates["unmatched"] += 1
        fields = outcome.model_dump(
            include={"request_id", "question", "label", "was_right"}, exclude_none=True
        )
        self.unmatched.append(fields | {"reason": reason})

    def summary(self) -> dict[str, Any]:
        return {
            "decisions": self.decisions,
            "outcomes": {fate: self.fates[fate] for fate in FATES},
            "unmatched": dict(Counter(outcome["reason"] for outcome in self.unmatched).most_common()),
        }


def _labelled(answer: LoggedAnswer, known: KnownOutcome) -> dict[str, Any]:
    question = answer.question.model_dump()
    if known.label is None:
        propensity = answer.propensities[answer.action]
        feedback = {
            "action": answer.acted_on,
            "outcome": float(bool(known.was_right)),
            "propensity": propensity,
        }
        return question | {"feedback": feedback}
    if isinstance(answer.question, Noul):
        return question | {"label": known.label == "true"}
    return question | {"label": known.label if isinstance(answer.question, Choice) else int(known.label)}


def _spelled(text: str, spellings: Mapping[str, str]) -> str | None:
    """Returns the one name that is spelled as `text`, exactly or else as people type it."""
    matches = [name for name, spelling in spellings.items() if spelling == text]
    if not matches:
        matches = [name for name, spelling in spellings.items() if label_key(spelling) == label_key(text)]
    return matches[0] if len(matches) == 1 else None


def answer_named(label: str | int | bool, answer: LoggedAnswer) -> str | None:
    """Returns the answer that a label names, however it is spelled.

    For a Score a JSON number is a position, and text is first a level.
    """
    question = answer.question
    text = as_outcome(label)
    if isinstance(question, Noul):
        return as_outcome(TRUTH[label_key(text)]) if label_key(text) in TRUTH else None
    is_position = isinstance(question, Score) and isinstance(label, int)
    if not is_position:
        name = answer.masked_options.get(text) or answer.masked_options.get(masked(text))
        if name:
            return name
    spellings = dict(zip(question.outcomes, question.outcomes, strict=True))
    if isinstance(question, Score) and isinstance(label, str):
        levels = dict(zip(question.outcomes, map(as_text, question.criteria), strict=True))
        are_numbers = any(label_key(level).lstrip("-").isdigit() for level in levels.values())
        if are_numbers or not label_key(text).isdigit():
            spellings = levels
    return _spelled(text, spellings)


def _known(outcome: Received, answer: LoggedAnswer) -> KnownOutcome | str:
    """Returns what the outcome says of the answer, or the reason that it says nothing."""
    if outcome.label is not None:
        label = answer_named(outcome.label, answer)
        return NO_ANSWER if label is None else KnownOutcome(label)
    outcomes = answer.question.outcomes
    if answer.acted_on is None:
        return NEEDS_A_LABEL
    if len(outcomes) > 2:
        return KnownOutcome(was_right=outcome.was_right)
    # With two answers, that one was wrong names the other.
    left = [name for name in outcomes if (name == answer.acted_on) == outcome.was_right]
    return KnownOutcome(left[0]) if left else NO_ANSWER


def _settle(outcomes: Sequence[Received], answer: LoggedAnswer, counts: OutcomeCounts) -> KnownOutcome | None:
    """Returns the outcome that stands. A repeat changes nothing, so it cannot undo its own correction."""
    standing = None
    seen: set[tuple[KnownOutcome, int]] = set()
    for outcome in sorted(outcomes, key=lambda outcome: outcome.revision):
        known = _known(outcome, answer)
        if isinstance(known, str):
            counts.refuse(outcome, known)
            continue
        has_label = standing is not None and standing.label is not None
        says_less = standing and has_label and known.was_right == standing.confirms(answer)
        if says_less or known == standing or (known, outcome.revision) in seen:
            counts.fates["duplicate"] += 1
        else:
            counts.fates["replaced" if standing else "used"] += 1
            standing = known
        seen.add((known, outcome.revision))
    return standing


def match(decisions: Iterable[Decision], outcomes: Iterable[Received]) -> tuple[list[Case], OutcomeCounts]:
    """Returns each decision's case, and the counts. `outcomes` come in the order of their arrival."""
    by_id = {decision.request_id: decision for decision in decisions}
    cases = {request_id: Case(decision, {}) for request_id, decision in sorted(by_id.items())}
    counts = OutcomeCounts(len(cases))
    by_answer = defaultdict(list)
    for outcome in outcomes:
        decision = by_id.get(outcome.request_id)
        if decision is None:
            counts.refuse(outcome, NO_DECISION)
            continue
        name = _spelled(outcome.question, {question: question for question in decision.answers})
        if name is None:
            counts.refuse(outcome, NO_QUESTION)
            continue
        by_answer[outcome.request_id, name].append(outcome)
    for (request_id, name), received in by_answer.items():
        if known := _settle(received, by_id[request_id].answers[name], counts):
            cases[request_id].known[name] = known
    return list(cases.values()), counts
