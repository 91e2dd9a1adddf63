"""A decision log as a source: each logged answer is a teacher's, unless an outcome says better."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, Self

from branchwise.errors import error_prefix
from branchwise.formats.decision_log import LOG_FORMAT, Decision, DecisionLog, Received, read_lines
from branchwise.storage.location import Location, is_uri
from branchwise_pipelines.tables.outcomes import Case, match
from branchwise_pipelines.tables.row import Row, Wanted

# Marks a row that was escalated. Those are the hard ones, so they would make any held-out figure too low.
ONLY_TRAINS = "x_only_trains"


@dataclass(frozen=True)
class LoggedDecisions:
    """A log, whose rows are labelled records. A row's line is its decision's number in the log."""

    name: str
    log: DecisionLog

    @classmethod
    def at(cls, root: str, location: str) -> Self:
        stands_alone = is_uri(location) or location.startswith(("/", "~"))
        folder = location if stands_alone else str(Location.at(root) / posixpath.normpath(location))
        return cls(location.partition("?")[0], DecisionLog.open(folder))

    def version(self) -> str:
        """Files are only ever added whole, and erasing adds one too, so their names tell."""
        names = (file.name for kind in ("decisions", "outcomes", "erased") for file in self.log.files(kind))
        return hashlib.sha256(" ".join(names).encode()).hexdigest()

    def rows(self, wanted: Wanted) -> Iterator[Row]:
        erased = self.log.erased()
        outcomes = defaultdict(list)
        for file in self.log.files("outcomes"):
            with error_prefix(str(file)):
                for request_id, line in read_lines(file):
                    outcomes[request_id].append(LOG_FORMAT.loads(Received, line))
        numbers = count(1)
        for file in self.log.files("decisions"):
            for (request_id, line), number in zip(read_lines(file), numbers, strict=False):
                if request_id in erased:
                    continue
                with error_prefix(str(file)):
                    decision = LOG_FORMAT.loads(Decision, line)
                (case,), _ = match([decision], sorted(outcomes[request_id], key=lambda each: each.time))
                if record := _record(case):
                    yield Row(number, record)


def _record(case: Case) -> dict[str, Any] | None:
    decision = case.decision
    questions = case.labelled_questions()
    is_escalated = False
    for name, answer in decision.answers.items():
        if name in questions or answer.answered_by == decision.model:
            continue
        target = dict(zip(answer.question.outcomes, answer.probabilities, strict=True))
        teacher = answer.answered_by or decision.model
        questions[name] = answer.question.model_dump() | {"target": target, "taught_by": teacher}
        is_escalated |= bool(answer.answered_by)
    if not questions:
        return None
    time = decision.time.isoformat()
    return {"state": decision.state, "questions": questions, "time": time, ONLY_TRAINS: is_escalated}
