"""A student's pass: the log's answers become records to train on, and a random sample to set thresholds."""

import json
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from branchwise.contract.answers import QuestionWarning
from branchwise.contract.hashing import stable_hash
from branchwise.contract.json import as_text
from branchwise.formats.decision_log import DecisionLog, LoggedAnswer
from branchwise.formats.manifest import Manifest
from branchwise.formats.takeover import MIN_OUTCOMES, LearnedQuestion, Takeover, TrafficCase
from branchwise_pipelines.decision_log.join import LogReader
from branchwise_pipelines.decision_log.outcomes import Case, OutcomeCounts
from branchwise_pipelines.recipe.teaching import SMALL_ENCODER
from branchwise_pipelines.retrain.folder import TRAFFIC
from branchwise_pipelines.retrain.ledger import Ledger, Tally, count_needed
from branchwise_pipelines.tables.starter.backbone import choose_encoder, make_excerpt

HELD_OUT_SHARE = 0.4
MAX_ROWS = 20_000
MAX_CHARACTERS = 60_000_000
# A longer state would crowd the others out, and teaches little.
MAX_STATE_CHARACTERS = 20_000
MIN_TARGET = 0.001
# Beside enough outcomes, the teacher's answers weigh so much less than they would in any other recipe.
TEACHER_WEIGHT = 0.3
RECORDS = "records.jsonl"
_EXCERPTS = 500


class LoggedRow(NamedTuple):
    """One question of a logged request."""

    request_id: str
    state: Any
    size: int
    target: dict[str, float] | None
    """The teacher's answer, if it was asked."""
    label: str | None


@dataclass
class _LatestRows:
    """Drops its oldest rows once it has too many, or too many characters."""

    max_rows: int
    max_size: int
    rows: deque[LoggedRow] = field(default_factory=deque)
    size: int = 0

    def add(self, row: LoggedRow) -> None:
        self.rows.append(row)
        self.size += row.size
        while len(self.rows) > self.max_rows or self.size > self.max_size:
            self.size -= self.rows.popleft().size


def _draw(purpose: str, request_id: str) -> float:
    return stable_hash(f"{purpose} {request_id}") % 2**32 / 2**32


class QuestionRows:
    """One question's rows, divided by request into those that train and those that set its threshold."""

    def __init__(self, name: str, tally: Tally, max_rows: int, max_size: int) -> None:
        self.name = name
        self.tally = tally
        self.answer: LoggedAnswer | None = None
        self.warnings: set[str] | None = None
        self.taught, self.labelled, self.random = (_LatestRows(max_rows, max_size) for _ in range(3))
        self._judging = {kind: _LatestRows(max_rows, max_size) for kind in ("random", "hard", "easy")}
        self._traffic: Counter[str] = Counter()
        self._with_outcomes: Counter[str] = Counter()

    def add(self, case: Case, name: str, teacher: str) -> None:
        decision = case.decision
        answer = decision.answers[name]
        teaching = answer.teaching
        self.answer = self.answer or answer
        is_current = answer.answered_by == teacher and not (
            self.tally.since and decision.time <= self.tally.since
        )
        target = answer.distribution if is_current else None
        label = case.known[name].label if name in case.known else None
        row = LoggedRow(decision.request_id, decision.state, len(as_text(decision.state)), target, label)
        is_held_out = _draw("held out", row.request_id) < HELD_OUT_SHARE
        kind = "easy" if not teaching else "random" if teaching.is_random else "hard"
        if target:
            warned = set(answer.warnings or ())
            self.warnings = warned if self.warnings is None else self.warnings & warned
        sets_threshold = bool(
            target and teaching and kind == "random" and (is_held_out or teaching.reason == "audit")
        )
        self._traffic[kind] += is_held_out
        if sets_threshold:
            self.random.add(row)
        if label is not None and is_held_out:
            self._with_outcomes[kind] += 1
            self._judging[kind].add(row)
        elif not sets_threshold and row.size <= MAX_STATE_CHARACTERS:
            if label is not None:
                self.labelled.add(row)
            elif target and not decision.warnings and name not in case.disputed:
                self.taught.add(row)

    def sample_outcomes(self) -> list[LoggedRow]:
        """Returns held-out outcomes that stand for the traffic. The others of them go to training.

        Hard requests may get outcomes more often than easy ones, so both are thinned to the lower rate.
        """
        rates = {
            kind: self._with_outcomes[kind] / self._traffic[kind]
            for kind in ("hard", "easy")
            if self._traffic[kind]
        }
        sample = list(self._judging["random"].rows)
        for kind, rate in rates.items():
            for row in self._judging[kind].rows:
                if _draw("thinned", row.request_id) < min(rates.values()) / rate:
                    sample.append(row)
                elif row.size <= MAX_STATE_CHARACTERS:
                    self.labelled.add(row)
        return sample


def _name_uniquely(ids: Iterable[str]) -> Iterator[str]:
    used: set[str] = set()
    for name in ids:
        numbered = (f"{name}_{number}" for number in count(2))
        free = next(candidate for candidate in chain([name], numbered) if candidate not in used)
        used.add(free)
        yield free


def _find_top(target: dict[str, float] | None) -> str | None:
    return max(target, key=target.__getitem__) if target else None


def _make_records(questions: Iterable[QuestionRows], teacher: str) -> Iterator[dict[str, Any]]:
    """Yields a request's outcomes and its teacher's answers as two records, since each has its own weight."""
    records: dict[tuple[str, bool], dict[str, Any]] = {}
    for question in questions:
        assert question.answer
        content = question.answer.question.model_dump()
        weight = TEACHER_WEIGHT if len(question.labelled.rows) >= MIN_OUTCOMES else 1
        for row in (*question.labelled.rows, *question.taught.rows):
            is_real = row.label is not None
            blank = {"state": row.state, "x_request_id": row.request_id, "questions": {}}
            record = records.setdefault((row.request_id, is_real), blank)
            if is_real:
                record["questions"][question.name] = content | {"target": {row.label: 1.0}}
                continue
            target = {name: float(p) for name, p in (row.target or {}).items() if p >= MIN_TARGET}
            record["questions"][question.name] = content | {"target": target, "taught_by": teacher}
            record["weight"] = min(weight, record.get("weight", 1))
    return iter(records.values())


def write_records(
    champion: Manifest, ledger: Ledger, log: DecisionLog, attempt: int, folder: Path
) -> tuple[dict[str, Any], Takeover] | None:
    """Writes the records and the sample. Returns the recipe and the takeover, unless the log has no rows."""
    assert champion.takeover
    keys = ledger.list_ready(champion.takeover)
    max_rows = max(MAX_ROWS, count_needed(champion.takeover))
    names = _name_uniquely(ledger.questions[key].id for key in keys)
    questions = {
        key: QuestionRows(name, ledger.questions[key], max_rows, MAX_CHARACTERS // 3 // len(keys))
        for key, name in zip(keys, names, strict=True)
    }
    counts = OutcomeCounts()
    for case in LogReader(log, model_name=champion.name).join(counts):
        for name, answer in case.decision.answers.items():
            if answer.content_hash in questions:
                questions[answer.content_hash].add(case, name, ledger.teacher)
    counts.warn_of_unmatched()
    usable = {
        key: question
        for key, question in questions.items()
        if question.taught.rows and question.answer and len(question.answer.probabilities) > 1
    }
    if not usable:
        return None

    learned = []
    with (folder / TRAFFIC).open("w", encoding="utf-8") as file:
        for key, question in usable.items():
            outcomes = question.sample_outcomes()
            for row in (*(sampled._replace(label=None) for sampled in question.random.rows), *outcomes):
                drawn = TrafficCase(key=key, state=row.state, teacher=_find_top(row.target), label=row.label)
                print(drawn.model_dump_json(), file=file)
            message = "The teacher gives this warning for this question."
            warnings = [
                QuestionWarning.model_validate({"type": kind, "message": message})
                for kind in sorted(question.warnings or ())
            ]
            labels = len(outcomes) + len(question.labelled.rows)
            learned.append(
                LearnedQuestion(
                    id=question.name,
                    key=key,
                    breaches=question.tally.breaches,
                    warnings=warnings,
                    labels=labels,
                )
            )
    records = list(_make_records(usable.values(), ledger.teacher))
    with (folder / RECORDS).open("w", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(record)}\n" for record in records)

    backbone = champion.spec.backbone.pinned_name
    if champion.spec.backbone.name == SMALL_ENCODER:
        sample = np.random.default_rng(0).permutation(len(records))[:_EXCERPTS]
        chosen = choose_encoder([make_excerpt(records[row]["state"]) for row in sample]).name
        backbone = backbone if chosen == SMALL_ENCODER else chosen
    recipe = {
        "backbone": backbone,
        "sources": [{"files": RECORDS}],
        "splits": {"validation": 0, "calibration": 0, "test": 0, "cross_validate": True},
        "redact": log.manifest().redact,
        "off_topic": {"share": 0.01},
        "tolerated_rejects": 1,
        "baseline": None,
    }
    return recipe, champion.takeover.model_copy(update={"attempt": attempt, "questions": learned})
