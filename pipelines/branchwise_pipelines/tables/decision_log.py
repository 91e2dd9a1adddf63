"""A decision log as a source: each logged answer is a teacher's, unless an outcome says better."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, Self

from branchwise.contract.json import as_text
from branchwise.contract.trained import loosely
from branchwise.errors import error_prefix
from branchwise.formats.decision_log import LOG_FORMAT, Decision, DecisionLog, Received, read_lines
from branchwise.storage.location import Location, is_uri
from branchwise_pipelines.tables.outcomes import Case, match
from branchwise_pipelines.tables.row import Row, Wanted

# Marks a row that was escalated. Those are the hard ones, so they would make any held-out figure too low.
ONLY_TRAINS = "x_only_trains"
# A student stops escalating a question once it has trained on it, however little.
FEWEST_STATES = 50


@dataclass(frozen=True)
class LoggedDecisions:
    """A log, whose rows are labelled records. A row's line is its decision's number in the log."""

    name: str
    log: DecisionLog
    taught_anyway: frozenset[str] = frozenset()
    """The instructions, loosely, of the questions that the recipe's other sources ask."""

    @classmethod
    def at(cls, root: str, location: str, taught_anyway: Iterable[Any] = ()) -> Self:
        stands_alone = is_uri(location) or location.startswith(("/", "~"))
        folder = location if stands_alone else str(Location.at(root) / posixpath.normpath(location))
        return cls(
            location.partition("?")[0], DecisionLog.open(folder), frozenset(map(loosely, taught_anyway))
        )

    def version(self) -> str:
        """Files are only ever added whole, and erasing adds one too, so their names tell."""
        names = (file.name for kind in ("decisions", "outcomes", "erased") for file in self.log.files(kind))
        return hashlib.sha256(" ".join(names).encode()).hexdigest()

    def _decisions(self) -> Iterator[tuple[int, Decision]]:
        erased = self.log.erased()
        numbers = count(1)
        for file in self.log.files("decisions"):
            for (request_id, line), number in zip(read_lines(file), numbers, strict=False):
                if request_id not in erased:
                    with error_prefix(str(file)):
                        decision = LOG_FORMAT.loads(Decision, line)
                    yield number, decision

    def _too_rare(self) -> set[str]:
        """Returns the hashes of the new questions that were escalated too seldom to learn."""
        states = defaultdict(set)
        for _, decision in self._decisions():
            for answer in decision.answers.values():
                is_new = loosely(answer.question.instructions) not in self.taught_anyway
                if is_new and answer.answered_by not in (None, decision.model):
                    states[answer.content_hash].add(hash(as_text(decision.state)))
        return {key for key, asked_of in states.items() if len(asked_of) < FEWEST_STATES}

    def rows(self, wanted: Wanted) -> Iterator[Row]:
        """Yields a row for each decision. One that teaches nothing has no questions."""
        too_rare = self._too_rare()
        outcomes = defaultdict(list)
        for file in self.log.files("outcomes"):
            with error_prefix(str(file)):
                for request_id, line in read_lines(file):
                    outcomes[request_id].append(LOG_FORMAT.loads(Received, line))
        for number, decision in self._decisions():
            own = sorted(outcomes.get(decision.request_id, ()), key=lambda outcome: outcome.time)
            (case,), _ = match([decision], own)
            yield Row(number, _record(case, too_rare))


def _record(case: Case, too_rare: set[str]) -> dict[str, Any]:
    decision = case.decision
    questions = case.labelled_questions()
    is_escalated = False
    for name, answer in decision.answers.items():
        if answer.content_hash in too_rare:
            questions.pop(name, None)
            continue
        if name in questions or answer.answered_by == decision.model:
            continue
        target = dict(zip(answer.question.outcomes, answer.probabilities, strict=True))
        teacher = answer.answered_by or decision.model
        questions[name] = answer.question.model_dump() | {"target": target, "taught_by": teacher}
        is_escalated |= bool(answer.answered_by)
    time = decision.time.isoformat()
    return {"state": decision.state, "questions": questions, "time": time, ONLY_TRAINS: is_escalated}
