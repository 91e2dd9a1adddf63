"""A decision log as a source: outcomes are labels, and the other sound answers are a teacher's."""

import hashlib
import logging
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

from branchwise.artifacts.erasures import follow_log
from branchwise.contract.trained import loosely
from branchwise.errors import InputError
from branchwise.formats.decision_log import DecisionLog
from branchwise.rows.columns import cell, get_text
from branchwise.rows.row import Row, Wanted
from branchwise.rows.source import Source
from branchwise.storage.location import Location
from branchwise_pipelines.decision_log.answers import TOO_RARE, AnswerScreen
from branchwise_pipelines.decision_log.join import LogReader
from branchwise_pipelines.decision_log.outcomes import Case, NewOptions, OutcomeCounts, name_commonest
from branchwise_pipelines.tables.files import is_absolute
from branchwise_pipelines.tables.inputs import Input

# Marks a row that was escalated. Those are the hard ones, so they would make any held-out figure too low.
ONLY_TRAINS = "x_only_trains"

logger = logging.getLogger(__name__)


class LogSurvey(NamedTuple):
    """What only the whole log tells about one of its decisions."""

    screen: AnswerScreen
    new_options: NewOptions
    left_out: dict[str, Counter[str]]
    """The answers that teach nothing, by reason and question."""


@dataclass(frozen=True)
class LoggedDecisions:
    """A log, whose rows are labelled records. A row's line is its decision's number in the log."""

    name: str
    log: DecisionLog
    inputs: Sequence[Input] = field(default=(), compare=False, repr=False)
    """All the recipe's inputs. A question that one of the others asks is not new."""
    start_from: str | None = None
    label_map: Mapping[str, Mapping[str, str]] = field(default_factory=dict, compare=False, repr=False)
    model_name: str | None = None
    """If given, only this model's decisions are read."""

    @classmethod
    def at(
        cls,
        root: str,
        location: str,
        inputs: Sequence[Input] = (),
        start_from: str | None = None,
        label_map: Mapping[str, Mapping[str, str]] | None = None,
    ) -> Self:
        folder = location if is_absolute(location) else str(Location.at(root) / posixpath.normpath(location))
        return cls(location.partition("?")[0], DecisionLog.open(folder), inputs, start_from, label_map or {})

    @cached_property
    def _reader(self) -> LogReader:
        return LogReader(self.log, model_name=self.model_name)

    def version(self) -> str:
        """Files are only ever added whole, and erasing adds one too, so their names tell what it holds."""
        files = [*self._reader.outcome_files, *self._reader.decision_files, *self.log.files("erased")]
        names = [file.name for file in files]
        # What teaches also depends on `start_from`, and on which of the versions that answered are here.
        left_out = sorted((reason, counts.total()) for reason, counts in self.survey.left_out.items())
        latest = (change.latest for change in self.survey.new_options.values())
        renames = "".join(sorted({known.model_dump_json() for known in latest if known and known.renamed}))
        return hashlib.sha256(f"{names} {left_out}{renames}".encode()).hexdigest()

    def rows(self, wanted: Wanted) -> Iterator[Row]:
        """Yields a row for each decision. One that teaches nothing has no questions."""
        return (Row(case.number, record) for case, record in self.list_cases())

    def list_cases(self) -> Iterator[tuple[Case, dict[str, Any]]]:
        for case in self._reader.join(OutcomeCounts(), self.survey.new_options):
            yield case, _make_record(case, self.survey.screen)

    def _asked_elsewhere(self) -> Iterator[Any]:
        """Yields the instructions of the other inputs' questions."""
        for part in self.inputs:
            if isinstance(part.layout, Source) and part.layout.questions:
                yield from (question.instructions for question in part.layout.questions.values())
            elif not isinstance(part.origin, LoggedDecisions):  # labelled records
                for row in part.rows():
                    questions = row.values.get("questions")
                    for question in questions.values() if isinstance(questions, dict) else ():
                        yield question.get("instructions") if isinstance(question, dict) else None

    def _list_labels(self, question_id: str) -> set[str]:
        """Returns the names that the recipe and its other inputs give that question's options."""
        renamed = self.label_map.get(question_id, {})
        labels = {*renamed, *renamed.values()}
        for part in self.inputs:
            asked = part.layout.questions.get(question_id) if isinstance(part.layout, Source) else None
            if not asked:
                continue
            labels.update(map(get_text, asked.criteria or ()), (asked.label_map or {}).values())
            for row in part.rows() if asked.takes_options_from_labels and asked.label else ():
                with suppress(InputError):  # ingest reports the row
                    labels.add(get_text(cell(row.values, str(asked.label))))
        return labels

    @cached_property
    def survey(self) -> LogSurvey:
        """Reads the log on the driver, and says what will not teach. Workers get the result."""
        follow_log(self.log)
        screen = AnswerScreen(set(map(loosely, self._asked_elsewhere())), self.start_from)
        counts = OutcomeCounts()
        new_options = self._reader.find_new_options(cache(self._list_labels))
        # By question id, content hash, reason to leave out, and having an outcome.
        tally = Counter(
            (name, answer.content_hash, screen.observe(case, name), name in case.known)
            for case in self._reader.join(counts, new_options)
            for name, answer in case.decision.answers.items()
        )
        counts.warn_of_unmatched()
        left_out: dict[str, Counter[str]] = defaultdict(Counter)
        new: Counter[str] = Counter()
        for (name, key, reason, has_outcome), number in tally.items():
            if not (reason or has_outcome) and screen.is_too_rare(key):
                reason = TOO_RARE
            if reason:
                left_out[reason][name] += number
            elif screen.is_new[key]:
                new[name] += number
        for reason, questions in left_out.items():
            logger.warning(
                "Warning: in %s, answers are left out because %s: %s, to %s.",
                *(self.name, reason, f"{questions.total():,}", name_commonest(questions)),
            )
        if new:
            logger.warning(
                "%s brings questions that no other source asks. A model that trains on them answers them "
                "with no warning. Their answers: %s.",
                *(self.name, name_commonest(new)),
            )
        return LogSurvey(screen, new_options, dict(left_out))


def _make_record(case: Case, screen: AnswerScreen) -> dict[str, Any]:
    decision = case.decision
    questions = case.labelled_questions()
    is_escalated = False
    for name, answer in decision.answers.items():
        if name in case.known or screen.find_omission(case, name) or screen.is_too_rare(answer.content_hash):
            continue
        teacher = answer.answered_by or decision.model
        questions[name] = answer.question.model_dump() | {"target": answer.distribution, "taught_by": teacher}
        is_escalated |= bool(answer.answered_by)
    # Moved to `train`, an outcome would be dropped wherever a held-out split has its state too.
    return case.request_fields() | {"questions": questions, ONLY_TRAINS: is_escalated and not case.known}
