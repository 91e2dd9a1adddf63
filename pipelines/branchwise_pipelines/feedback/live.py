"""How each version is doing on live traffic, period by period, against its own profile.

Shapes: N answers, B resamples.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from branchwise.errors import BranchwiseError
from branchwise.formats.decision_log import DecisionLog, LoggedAnswer
from branchwise.formats.manifest import AnswerProfile
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.quality.bootstrap import intervals
from branchwise.quality.calibration import MIN_PROFILED, confidence_counts
from branchwise.quality.metrics import average, calibration_error
from branchwise_pipelines.decision_log.join import LogReader, Window
from branchwise_pipelines.decision_log.outcomes import Case, KnownOutcome, OutcomeCounts
from branchwise_pipelines.feedback import LivePeriod, LiveQuestion, LiveReport, drift
from branchwise_pipelines.feedback.promises import PromiseMonitor

MAX_LISTED = 20
MIN_PER_PERIOD = 100
MIN_JUDGED = 50

logger = logging.getLogger(__name__)


class LiveAnswer(NamedTuple):
    """What the report needs of one logged answer."""

    time: datetime
    model: str
    question: str
    key: str
    type: str
    answer: str
    top: float
    is_flagged: bool
    is_right: bool
    weight: float
    """0 where nothing says whether the top answer was right."""


def is_rare(times_asked: int, num_questions: int) -> bool:
    """Returns whether a long report merges the question, since callers may make up an id for each request."""
    return times_asked < MIN_PROFILED and num_questions > MAX_LISTED


def _judge_top(answer: LoggedAnswer, top: str, known: KnownOutcome | None) -> tuple[bool, float]:
    """Returns whether the top answer was right, and the weight of that verdict.

    Under exploration only the top answer's own turns count, so the kind of outcome cannot bias it.
    """
    if known and answer.acted_on == top:
        return known.confirms(answer), 1 / answer.propensities[answer.action]
    if known and known.label is not None and len(answer.propensities) == 1:
        return known.label == top, 1.0
    return False, 0.0


def observe(cases: Iterable[Case]) -> Iterator[LiveAnswer]:
    for case in cases:
        decision = case.decision
        for name, answer in case.decision.answers.items():
            top = answer.top
            asked = decision.time, decision.model, name, answer.content_hash, answer.question.type
            verdict = _judge_top(answer, top, case.known.get(name))
            yield LiveAnswer(*asked, top, max(answer.probabilities), bool(decision.warnings), *verdict)


def _measure(rows: Sequence[LiveAnswer]) -> LivePeriod:
    judged = [row for row in rows if row.weight]
    period = LivePeriod(
        start=rows[0].time.isoformat(timespec="seconds"),
        decisions=len(rows),
        judged=len(judged),
        confidence=float(np.mean([row.top for row in rows])),
        flagged=float(np.mean([row.is_flagged for row in rows])),
        intervals={},
    )
    if judged:
        top_N, right_N, weight_N = np.array([(row.top, row.is_right, row.weight) for row in judged]).T

        def statistics(drawn_NB: Tensor) -> dict[str, Tensor]:
            weights_NB = drawn_NB * torch.tensor(weight_N)[:, None]
            return {
                "accuracy": average(right_N, weights_NB),
                "ece": calibration_error(top_N, right_N, weights_NB),
            }

        period.accuracy, period.ece = map(float, statistics(torch.ones(len(judged), 1)).values())
        period.intervals = intervals(statistics, np.arange(len(judged)))
    return period


def _find_drift(
    rows: Sequence[LiveAnswer], period: LivePeriod, usual: AnswerProfile, flagged: float
) -> list[str]:
    count = sum(usual.confidence)
    confidence = confidence_counts(np.array([row.top for row in rows]))
    signals = {
        "accuracy": not usual.is_agreement
        and drift.share_has_risen(1 - usual.right / count, count, 1 - (period.accuracy or 0), period.judged),
        "confidence": drift.has_drifted(usual.confidence, confidence),
        "answers": drift.answers_have_drifted(usual.answers, Counter(row.answer for row in rows)),
        "states": drift.share_has_risen(flagged, count, period.flagged, len(rows)),
    }
    return [name for name, is_raised in signals.items() if is_raised]


def _summarise_question(
    name: str, rows: list[LiveAnswer], usual: AnswerProfile | None, flagged: float, max_periods: int
) -> LiveQuestion:
    """`flagged` is the share of states that the guard was fitted to flag."""
    rows.sort()
    count = max(1, min(max_periods, len(rows) // MIN_PER_PERIOD))
    parts = [rows[number * len(rows) // count : (number + 1) * len(rows) // count] for number in range(count)]
    periods = list(map(_measure, parts))
    for part, period in zip(parts, periods, strict=True):
        period.drift = _find_drift(part, period, usual, flagged) if usual else None
    # Outcomes come late, so the latest period that says anything of accuracy may not be the last.
    judged = next((period for period in reversed(periods) if period.judged >= MIN_JUDGED), periods[-1])
    lagging = [signal for signal in judged.drift or () if signal == "accuracy"]
    overall = _measure(rows) if count > 1 else periods[0]
    return LiveQuestion(
        **overall.model_dump(exclude={"drift"}, exclude_unset=True, by_alias=False),
        drift=list(dict.fromkeys(lagging + (periods[-1].drift or []))) if usual else None,
        model=rows[0].model,
        question=name or Counter(row.question for row in rows).most_common(1)[0][0],
        to=rows[-1].time.isoformat(),
        usual_accuracy=usual.right / sum(usual.confidence) if usual and not usual.is_agreement else None,
        periods=periods,
    )


def _fetch_profiles(model: str) -> tuple[dict[str, AnswerProfile], float]:
    """Returns a version's profiles, and the share of usual states that its guard flags."""
    try:
        manifest = fetch_model(model).manifest
        return manifest.temperatures.profiles, manifest.topics.share if manifest.topics else 0
    except BranchwiseError as error:
        logger.warning("Warning: the drift of %s is not judged. %s", model, error)
        return {}, 0


def _fetch_if_there(model: str) -> ResolvedModel | None:
    with suppress(BranchwiseError):  # `summarise` warns of it
        return fetch_model(model)
    return None


def summarise(observed: Iterable[LiveAnswer], max_periods: int) -> list[LiveQuestion]:
    """Returns the figures of each version and question.

    A question goes by its content if the version knows that, else by its id, and a rare id by its type.
    """
    seen = list(observed)
    fetch_profiles = cache(_fetch_profiles)
    groups = defaultdict(list)
    asked = Counter(row.question for row in seen)
    for row in seen:
        name = f"(other {row.type})" if is_rare(asked[row.question], len(asked)) else row.question
        question = (row.key, "") if row.key in fetch_profiles(row.model)[0] else (row.type, name)
        groups[row.model, *question].append(row)
    summaries = []
    for (model, key, name), rows in groups.items():
        profiles, flagged = fetch_profiles(model)
        summaries.append(_summarise_question(name, rows, profiles.get(key), flagged, max_periods))
    return sorted(summaries, key=lambda summary: (summary.question, summary.start, summary.model))


def has_drifted(questions: Sequence[LiveQuestion]) -> bool:
    """Returns whether any has drifted. Of each model and question, only the last version to answer counts."""
    by_time = sorted(questions, key=lambda summary: summary.to)
    keys = [(summary.model.rpartition("/")[0], summary.question) for summary in by_time]
    current = dict(zip(keys, by_time, strict=True))
    return any(
        each.drift and each.model == current[key].model for key, each in zip(keys, by_time, strict=True)
    )


def report_live(log: DecisionLog, window: Window, max_periods: int) -> LiveReport:
    reader = LogReader(log, window)
    counts = OutcomeCounts()
    promises = PromiseMonitor(cache(_fetch_if_there), window.since)
    questions = summarise(
        observe(promises.watch(reader.join(counts, reader.find_new_options()))), max_periods
    )
    return LiveReport(
        **counts.summary(),
        examples=counts.examples,
        drifted=has_drifted(questions),
        questions=questions,
        promises=promises.report(),
    )
