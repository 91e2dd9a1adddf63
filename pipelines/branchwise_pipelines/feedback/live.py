"""How each version is doing on live traffic, period by period, against its own profile.

Shapes: N answers, B resamples.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from branchwise.errors import BranchwiseError
from branchwise.formats.decision_log import LoggedAnswer
from branchwise.formats.manifest import AnswerProfile
from branchwise.loading.resolve import fetch_model
from branchwise.quality.bootstrap import intervals
from branchwise.quality.calibration import MIN_PROFILED, confidence_counts
from branchwise.quality.metrics import average, calibration_error
from branchwise_pipelines.decision_log.join import LogReader
from branchwise_pipelines.decision_log.outcomes import Case, KnownOutcome, OutcomeCounts
from branchwise_pipelines.feedback import LiveReport, drift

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


def _verdict(answer: LoggedAnswer, top: str, known: KnownOutcome | None) -> tuple[bool, float]:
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
            question = answer.question
            best = int(np.argmax(answer.probabilities))
            top = question.outcomes[best]
            asked = decision.time, decision.model, name, answer.content_hash, question.type
            verdict = _verdict(answer, top, case.known.get(name))
            yield LiveAnswer(*asked, top, answer.probabilities[best], bool(decision.warnings), *verdict)


def _figures(rows: Sequence[LiveAnswer]) -> dict[str, Any]:
    judged = [row for row in rows if row.weight]
    figures: dict[str, Any] = {
        "from": rows[0].time.isoformat(timespec="seconds"),
        "decisions": len(rows),
        "judged": len(judged),
        "confidence": float(np.mean([row.top for row in rows])),
        "flagged": float(np.mean([row.is_flagged for row in rows])),
        "intervals": {},
    }
    if judged:
        top_N, right_N, weight_N = np.array([(row.top, row.is_right, row.weight) for row in judged]).T

        def statistics(drawn_NB: Tensor) -> dict[str, Tensor]:
            weights_NB = drawn_NB * torch.tensor(weight_N)[:, None]
            return {
                "accuracy": average(right_N, weights_NB),
                "ece": calibration_error(top_N, right_N, weights_NB),
            }

        figures |= {name: float(value) for name, value in statistics(torch.ones(len(judged), 1)).items()}
        figures["intervals"] = intervals(statistics, np.arange(len(judged)))
    return figures


def _signals(
    rows: Sequence[LiveAnswer], figures: dict[str, Any], usual: AnswerProfile, flagged: float
) -> list[str]:
    count = sum(usual.confidence)
    errors = 1 - figures.get("accuracy", math.nan)
    confidence = confidence_counts(np.array([row.top for row in rows]))
    signals = {
        "accuracy": not usual.is_agreement
        and drift.share_has_risen(1 - usual.right / count, count, errors, figures["judged"]),
        "confidence": drift.has_drifted(usual.confidence, confidence),
        "answers": drift.answers_have_drifted(usual.answers, Counter(row.answer for row in rows)),
        "states": drift.share_has_risen(flagged, count, figures["flagged"], len(rows)),
    }
    return [name for name, is_raised in signals.items() if is_raised]


def _question(
    rows: list[LiveAnswer], usual: AnswerProfile | None, flagged: float, max_periods: int
) -> dict[str, Any]:
    """`flagged` is the share of states that the guard was fitted to flag."""
    rows.sort()
    count = max(1, min(max_periods, len(rows) // MIN_PER_PERIOD))
    periods: list[dict[str, Any]] = []
    for number in range(count):
        period_rows = rows[number * len(rows) // count : (number + 1) * len(rows) // count]
        figures = _figures(period_rows)
        figures["drift"] = _signals(period_rows, figures, usual, flagged) if usual else None
        periods.append(figures)
    # Outcomes come late, so the latest period that says anything of accuracy may not be the last.
    judged = next((period for period in reversed(periods) if period["judged"] >= MIN_JUDGED), periods[-1])
    lagging = [name for name in judged["drift"] or () if name == "accuracy"]
    overall = _figures(rows) if count > 1 else periods[0]
    return overall | {
        "to": rows[-1].time.isoformat(),
        "usual_accuracy": usual.right / sum(usual.confidence) if usual and not usual.is_agreement else None,
        "drift": list(dict.fromkeys(lagging + periods[-1]["drift"])) if usual else None,
        "periods": periods,
    }


def _fetch_profiles(model: str) -> tuple[dict[str, AnswerProfile], float]:
    """Returns a version's profiles, and the share of usual states that its guard flags."""
    try:
        manifest = fetch_model(model).manifest
        return manifest.temperatures.profiles, manifest.topics.share if manifest.topics else 0
    except BranchwiseError as error:
        logger.warning("Warning: the drift of %s is not judged. %s", model, error)
        return {}, 0


def summarise(observed: Iterable[LiveAnswer], max_periods: int) -> list[dict[str, Any]]:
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
        shown_name = name or Counter(row.question for row in rows).most_common(1)[0][0]
        profiles, flagged = fetch_profiles(model)
        figures = _question(rows, profiles.get(key), flagged, max_periods)
        summaries.append({"model": model, "question": shown_name, **figures})
    return sorted(summaries, key=lambda summary: (summary["question"], summary["from"], summary["model"]))


def has_drifted(questions: Sequence[dict[str, Any]]) -> bool:
    """Returns whether any has drifted. Of each model and question, only the last version to answer counts."""

    def key(summary: dict[str, Any]) -> tuple[str, str]:
        return summary["model"].rpartition("/")[0], summary["question"]

    by_time = sorted(questions, key=lambda summary: summary["to"])
    current = {key(summary): summary["model"] for summary in by_time}
    return any(summary["drift"] for summary in by_time if summary["model"] == current[key(summary)])


def report_live(reader: LogReader, max_periods: int) -> LiveReport:
    counts = OutcomeCounts()
    questions = summarise(observe(reader.join(counts, reader.find_new_options())), max_periods)
    drifted = has_drifted(questions)
    return LiveReport(**counts.summary(), examples=counts.examples, drifted=drifted, questions=questions)
