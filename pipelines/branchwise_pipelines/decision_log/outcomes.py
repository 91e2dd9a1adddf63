"""Settling what is known of each logged answer, from outcomes that come late, twice, or corrected."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from branchwise.contract.json import as_text
from branchwise.contract.records import LabelledChoice, Record, as_outcome
from branchwise.contract.requests import MAX_OPTIONS, Choice, Noul, Score
from branchwise.contract.taxonomy import conform_question
from branchwise.contract.trained import MAX_QUESTIONS, TrainedQuestion
from branchwise.errors import join_first
from branchwise.formats.decision_log import Decision, LoggedAnswer, Received
from branchwise.formats.erasures import LIVE_TASK
from branchwise.rows.values import TRUTH, label_key

FATES = ("used", "duplicate", "replaced", "unmatched")
NO_DECISION = "no such decision: it was not sampled, was dropped, has expired or is not yet written"
NO_QUESTION = "the request had no such question"
NO_ANSWER = "the label is not an answer to the question"
NEEDS_A_LABEL = "the action stood for no one answer, so only a label says what was right"
# A label that fewer requests have is taken for a slip, and not for an option that the menu lacks.
MIN_NEW_OPTION_REQUESTS = 5
MAX_NAMED = 5
MAX_EXAMPLES = 20
_REMEDIES = {
    NO_DECISION: "Check their ids, `serve --decisions-share` and the log's retention.",
    NO_QUESTION: "Send them again with the question's id, as with `branchwise feedback add`.",
    NO_ANSWER: "Send them again with a label from the menu, as with `branchwise feedback add`. A Choice "
    f"gains an option once {MIN_NEW_OPTION_REQUESTS} requests have it as their label, or once a version or "
    "the recipe's `label_map` names it.",
    NEEDS_A_LABEL: "Send them again with a `label`, as with `branchwise feedback add`.",
}

logger = logging.getLogger(__name__)


class MenuChange(NamedTuple):
    """How a logged question's menu differs from the names that its outcomes use."""

    added: Sequence[str] = ()
    """The options that outcomes name and it lacks."""
    latest: TrainedQuestion | None = None
    """The same question in the model's current version."""


NewOptions = Mapping[str, MenuChange]
"""By the question's content hash."""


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
    disputed: set[str] = field(default_factory=set)
    """The questions whose outcomes could not be used, and so may speak against the logged answer."""
    number: int = 0
    """The decision's position in the log, from 1."""
    renamed: dict[str, TrainedQuestion] = field(default_factory=dict)
    """By id, the questions whose options have other names in the current version."""

    def labelled_questions(self) -> dict[str, dict[str, Any]]:
        """Returns the settled questions, in the current version's names wherever those can say the same."""
        questions = {
            name: _label_question(self.decision.answers[name], known) for name, known in self.known.items()
        }
        for name in self.renamed.keys() & questions.keys():
            if conformed := conform_question(LabelledChoice(**questions[name]), self.renamed[name]):
                questions[name] = conformed.model_dump(exclude_none=True)
        return questions

    def request_fields(self) -> dict[str, Any]:
        """Returns what a record keeps of the request, besides its questions."""
        decision = self.decision
        return {
            "state": decision.state,
            "time": decision.time.isoformat(),
            "x_request_id": decision.request_id,
        }

    def record(self) -> Record:
        document = {"questions": self.labelled_questions(), "task": LIVE_TASK}
        return Record.model_validate(self.request_fields() | document)


@dataclass
class OutcomeCounts:
    """How many decisions there were, what became of their outcomes, and which of those matched none."""

    decisions: int = 0
    fates: Counter[str] = field(default_factory=Counter)
    examples: list[dict[str, Any]] = field(default_factory=list)
    """The first few unmatched outcomes, each with its reason."""
    unmatched_file: IO[str] | None = None
    """Takes all of them, as JSON Lines."""
    unmatched: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """By reason, the counts of the labels or questions at fault."""
    first_unmatched: dict[str, str] = field(default_factory=dict)
    """By reason, a request's id."""
    off_menu: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many requests have each label that could be a new option, by content hash and label."""
    choices: dict[str, tuple[str, str, Choice]] = field(default_factory=dict)
    """By content hash, the model, the id and the question of each Choice that has an outcome."""

    def warn_of_unmatched(self) -> None:
        for reason, count in self.summary()["unmatched"].items():
            key = "label" if reason == NO_ANSWER else "question"
            named = name_commonest(self.unmatched[reason])
            logger.warning(
                "Warning: outcomes that cannot be used: %s, such as that of %s, with the %s %s. "
                "The reason: %s. %s",
                *(f"{count:,}", self.first_unmatched[reason], key, named, reason, _REMEDIES[reason]),
            )

    def refuse(self, outcome: Received, reason: str) -> None:
        self.fates["unmatched"] += 1
        sent = {"request_id", "question", "label", "was_right"}
        fields = outcome.model_dump(include=sent, exclude_none=True) | {"reason": reason}
        self.unmatched[reason][str(outcome.label) if reason == NO_ANSWER else outcome.question] += 1
        self.first_unmatched.setdefault(reason, outcome.request_id)
        if len(self.examples) < MAX_EXAMPLES:
            self.examples.append(fields)
        if self.unmatched_file:
            print(json.dumps(fields), file=self.unmatched_file)

    def summary(self) -> dict[str, Any]:
        reasons = Counter({reason: names.total() for reason, names in self.unmatched.items()})
        return {
            "decisions": self.decisions,
            "outcomes": {fate: self.fates[fate] for fate in FATES},
            "unmatched": dict(reasons.most_common()),
        }


def name_commonest(counts: Counter[str]) -> str:
    """Returns the commonest names with their counts, for a message."""
    shown = [f"{name[:60]!r} ({count:,})" for name, count in counts.most_common(MAX_NAMED)]
    return join_first(shown, len(counts))


def _label_question(answer: LoggedAnswer, known: KnownOutcome) -> dict[str, Any]:
    question = answer.question.model_dump()
    if known.label is None:
        verdict = {"action": answer.acted_on, "outcome": float(bool(known.was_right))}
        return question | {"feedback": verdict | {"propensity": answer.propensities[answer.action]}}
    if isinstance(answer.question, Noul):
        return question | {"label": known.label == "true"}
    return question | {"label": known.label if isinstance(answer.question, Choice) else int(known.label)}


def _find_spelling(text: str, spellings: Mapping[str, str]) -> str | None:
    """Returns the one name that is spelled as `text`, exactly or else as people type it."""
    matches = [name for name, spelling in spellings.items() if spelling == text]
    if not matches:
        matches = [name for name, spelling in spellings.items() if label_key(spelling) == label_key(text)]
    return matches[0] if len(matches) == 1 else None


def find_answer(label: str | int | bool, answer: LoggedAnswer) -> str | None:
    """Returns the answer that a label names, however it is spelled.

    For a Score a JSON number is a position, and text is first a level.
    """
    question = answer.question
    text = as_outcome(label)
    if isinstance(question, Noul):
        return as_outcome(TRUTH[label_key(text)]) if label_key(text) in TRUTH else None
    is_position = isinstance(question, Score) and isinstance(label, int)
    if not is_position and (name := answer.find_masked(text)) is not None:
        return name
    spellings = dict(zip(question.outcomes, question.outcomes, strict=True))
    if isinstance(question, Score) and isinstance(label, str):
        levels = dict(zip(question.outcomes, map(as_text, question.criteria), strict=True))
        are_numbers = any(label_key(level).lstrip("-").isdigit() for level in levels.values())
        if are_numbers or not label_key(text).isdigit():
            spellings = levels
    return _find_spelling(text, spellings)


def _interpret(outcome: Received, answer: LoggedAnswer) -> KnownOutcome | str:
    """Returns what the outcome says of the answer, or the reason that it says nothing."""
    if outcome.label is not None:
        label = find_answer(outcome.label, answer)
        return NO_ANSWER if label is None else KnownOutcome(label)
    outcomes = answer.question.outcomes
    if answer.acted_on is None:
        return NEEDS_A_LABEL
    if len(outcomes) > 2:
        return KnownOutcome(was_right=outcome.was_right)
    # With two answers, that one was wrong names the other.
    left = [name for name in outcomes if (name == answer.acted_on) == outcome.was_right]
    return KnownOutcome(left[0]) if left else NO_ANSWER


def _could_be_an_option(label: str | int | bool | None, answer: LoggedAnswer) -> bool:
    """Whether a label that names no answer is a name, and not a position, a verdict, a mask or ambiguous."""
    if not (isinstance(label, str) and isinstance(answer.question, Choice)):
        return False
    key = label_key(label)
    is_name = bool(key) and not (key in TRUTH or key.isdigit() or key.startswith("[hash "))
    return is_name and key not in map(label_key, answer.question.outcomes)


def _add_options(answer: LoggedAnswer, options: Sequence[str]) -> LoggedAnswer:
    question = answer.question
    if not (options and isinstance(question, Choice)):
        return answer
    added = options[: MAX_OPTIONS - len(question.criteria)]
    question = question.model_copy(update={"criteria": question.criteria | dict.fromkeys(added)})
    probabilities = [*answer.probabilities, *[0.0] * len(added)]
    return answer.model_copy(update={"question": question, "probabilities": probabilities})


def _rename_label(outcome: Received, answer: LoggedAnswer, latest: TrainedQuestion) -> Received:
    """Returns the outcome with its label as the decision named that option.

    A merged option confirms whichever of its parts the decision preferred.
    """
    label = outcome.label
    if not isinstance(label, str):
        return outcome
    if find_answer(label, answer) is not None and "merged_option" not in (answer.warnings or ()):
        return outcome
    (option,) = latest.rename([label])
    chances = answer.distribution
    parts = [name for name, new in zip(chances, latest.rename(list(chances)), strict=True) if new == option]
    best = max(parts, key=lambda name: (name == answer.acted_on, chances[name]), default=label)
    return outcome.model_copy(update={"label": best})


def _settle(outcomes: Sequence[Received], answer: LoggedAnswer, counts: OutcomeCounts) -> KnownOutcome | None:
    """Returns the outcome that stands. A repeat changes nothing, so it cannot undo its own correction."""
    standing = None
    seen: set[tuple[KnownOutcome, int]] = set()
    outcomes = sorted(outcomes, key=lambda outcome: outcome.revision)
    labels = {(sent.label, sent.revision): sent.label for sent in outcomes if sent.label is not None}
    latest = next(reversed(labels.values()), None)
    is_off_menu = latest is not None and find_answer(latest, answer) is None
    if is_off_menu and _could_be_an_option(latest, answer):
        counts.off_menu[answer.content_hash, str(latest).strip()] += 1
    for outcome in outcomes:
        known = _interpret(outcome, answer)
        # The latest label mends what could not be used, and withdraws earlier labels even if it cannot be.
        is_withdrawn = is_off_menu and outcome.label not in (None, latest)
        if is_withdrawn or (isinstance(known, str) and latest is not None and not is_off_menu):
            counts.fates["replaced"] += 1
            continue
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


def match(
    decision: Decision,
    number: int,
    outcomes: Iterable[Received],
    new_options: NewOptions,
    counts: OutcomeCounts,
) -> Case:
    """Settles a decision's outcomes, in the order of their arrival, and counts them into `counts`.

    Every answer with an outcome gains its `new_options`, or a menu would give its label away.
    """
    case = Case(decision, {}, number=number)
    answers = decision.answers
    by_question = defaultdict(list)
    for outcome in sorted(outcomes, key=lambda outcome: outcome.time):
        ids = {question: question for question in answers}
        name = decision.find_question(outcome.question) or _find_spelling(outcome.question, ids)
        if name is None:
            counts.refuse(outcome, NO_QUESTION)
        else:
            by_question[name].append(outcome)
    for name, received in by_question.items():
        answer = answers[name]
        if isinstance(answer.question, Choice) and len(counts.choices) < MAX_QUESTIONS:
            counts.choices.setdefault(answer.content_hash, (decision.model, name, answer.question))
        added, latest = new_options.get(answer.content_hash, MenuChange())
        answers[name] = _add_options(answer, added)
        if latest:
            received = [_rename_label(outcome, answers[name], latest) for outcome in received]
            if latest.renamed:
                case.renamed[name] = latest
        if known := _settle(received, answers[name], counts):
            case.known[name] = known
        else:
            case.disputed.add(name)
    return case
