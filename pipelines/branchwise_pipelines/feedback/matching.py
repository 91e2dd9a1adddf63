"""Settling what is known of each logged answer, from outcomes that come late, twice, or corrected."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from branchwise.contract.json import as_text
from branchwise.contract.records import Record, as_outcome
from branchwise.contract.requests import Choice, Noul, Score
from branchwise.formats.decision_log import Decision, LoggedAnswer, Received, masked
from branchwise.quality.calibration import FEWEST_PROFILED
from branchwise_pipelines.tables.mapping.values import TRUTH, label_key

TASK = "live"
MOST_LISTED = 20
FATES = ("used", "duplicate", "replaced", "unmatched")
NO_DECISION = "no such decision: it was not sampled, was dropped, has expired or is not yet written"
NO_QUESTION = "the request had no such question"
NO_ANSWER = "the label is not an answer to the question"
NEEDS_A_LABEL = "the action stood for no one answer, so only a label says what was right"


class KnownOutcome(NamedTuple):
    """One of the two."""

    label: str | None = None
    was_right: bool | None = None

    def confirms(self, answer: LoggedAnswer) -> bool:
        """Whether the action was right."""
        return bool(self.was_right) if self.label is None else self.label == answer.acted_on


@dataclass(frozen=True)
class Case:
    decision: Decision
    known: dict[str, KnownOutcome]
    """By question."""

    def record(self) -> Record:
        questions = {name: _labelled(self.decision.answers[name], own) for name, own in self.known.items()}
        document = {"state": self.decision.state, "questions": questions, "task": TASK}
        return Record.model_validate(document | {"time": self.decision.time.isoformat()})


def with_outcomes(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case.known]


def is_rare(times_asked: int, num_questions: int) -> bool:
    """Callers may make up an id for each request, so a long report merges the rare ones."""
    return times_asked < FEWEST_PROFILED and num_questions > MOST_LISTED


@dataclass
class OutcomeCounts:
    decisions: int = 0
    fates: Counter[str] = field(default_factory=Counter)
    unmatched: list[dict[str, Any]] = field(default_factory=list)

    def add(self, other: "OutcomeCounts") -> None:
        self.decisions += other.decisions
        self.fates.update(other.fates)
        self.unmatched += other.unmatched

    def refuse(self, outcome: Received, reason: str) -> None:
        self.fates["unmatched"] += 1
        told = outcome.model_dump(include={"request_id", "question", "label", "was_right"}, exclude_none=True)
        self.unmatched.append(told | {"reason": reason})

    def summary(self) -> dict[str, Any]:
        return {
            "decisions": self.decisions,
            "outcomes": {fate: self.fates[fate] for fate in FATES},
            "unmatched": dict(Counter(own["reason"] for own in self.unmatched).most_common()),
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
    """The one name whose spelling it is, exactly or else as people type it."""
    exact = [name for name, own in spellings.items() if own == text]
    matches = exact or [name for name, own in spellings.items() if label_key(own) == label_key(text)]
    return matches[0] if len(matches) == 1 else None


def answer_named(label: str | int | bool, answer: LoggedAnswer) -> str | None:
    """However it is spelled. For a Score a JSON number is a position, and text is first a level."""
    question = answer.question
    text = as_outcome(label)
    if isinstance(question, Noul):
        return as_outcome(TRUTH[label_key(text)]) if label_key(text) in TRUTH else None
    is_position = isinstance(question, Score) and isinstance(label, int)
    if not is_position and (
        name := answer.masked_options.get(text) or answer.masked_options.get(masked(text))
    ):
        return name
    spellings = dict(zip(question.outcomes, question.outcomes, strict=True))
    if isinstance(question, Score) and isinstance(label, str):
        levels = dict(zip(question.outcomes, map(as_text, question.criteria), strict=True))
        are_numbers = any(label_key(level).lstrip("-").isdigit() for level in levels.values())
        spellings = spellings if label_key(text).isdigit() and not are_numbers else levels
    return _spelled(text, spellings)


def _known(outcome: Received, answer: LoggedAnswer) -> KnownOutcome | str:
    """Or why it says nothing."""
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


def _settle(outcomes: Sequence[Received], answer: LoggedAnswer, tally: OutcomeCounts) -> KnownOutcome | None:
    """A repeat changes nothing, so one that is delivered again cannot undo its correction."""
    standing = None
    seen = set[tuple[KnownOutcome, int]]()
    for outcome in sorted(outcomes, key=lambda own: own.revision):
        if isinstance(known := _known(outcome, answer), str):
            tally.refuse(outcome, known)
            continue
        has_label = standing is not None and standing.label is not None
        says_less = standing and has_label and known.was_right == standing.confirms(answer)
        if says_less or known == standing or (known, outcome.revision) in seen:
            tally.fates["duplicate"] += 1
        else:
            tally.fates["replaced" if standing else "used"] += 1
            standing = known
        seen.add((known, outcome.revision))
    return standing


def match(decisions: Iterable[Decision], outcomes: Iterable[Received]) -> tuple[list[Case], OutcomeCounts]:
    """`outcomes` come in the order of their arrival."""
    by_id = {decision.request_id: decision for decision in decisions}
    cases = {request_id: Case(decision, {}) for request_id, decision in sorted(by_id.items())}
    tally = OutcomeCounts(len(cases))
    told = defaultdict(list)
    for outcome in outcomes:
        if (decision := by_id.get(outcome.request_id)) is None:
            tally.refuse(outcome, NO_DECISION)
        elif (name := _spelled(outcome.question, {own: own for own in decision.answers})) is None:
            tally.refuse(outcome, NO_QUESTION)
        else:
            told[outcome.request_id, name].append(outcome)
    for (request_id, name), own in told.items():
        if known := _settle(own, by_id[request_id].answers[name], tally):
            cases[request_id].known[name] = known
    return list(cases.values()), tally
