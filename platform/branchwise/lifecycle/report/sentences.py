"""A question's figures in plain words."""

import math
from collections.abc import Iterator, Sequence

from branchwise.errors import join_first
from branchwise.lifecycle.results.evaluation import Evaluation, QuestionMetrics
from branchwise.quality.results import Detection

CROSS_VALIDATED = (
    "The figures are cross-validated: each training record was answered by a fit that had not seen it."
)
MAX_NAMES = 5
MAX_NAME_LENGTH = 80
_BASELINES = {
    "bag_of_words": "a bag of words",
    "frozen_encoder": "a plain classifier on a frozen encoder",
    "letter_logits": "the untrained backbone",
    "majority": "always giving the commonest answer",
}


def list_names(names: Sequence[str]) -> str:
    shown = (
        name if len(name) <= MAX_NAME_LENGTH else f"{name[:MAX_NAME_LENGTH]}…" for name in names[:MAX_NAMES]
    )
    return join_first(list(map(repr, shown)), len(names))


def _quote(*answers: str) -> str:
    return list_names([{"true": "yes", "false": "no"}.get(answer, answer) for answer in answers])


def _format_rate(rate: float, is_bound: bool = False) -> str:
    """Returns a rate as people say it. "1 in 2" would blur a high one. A bound is rounded up."""
    if rate < 0.2:
        return f"1 in {math.floor(1 / rate) if is_bound else round(1 / rate):,}"
    return f"{math.ceil(100 * rate) if is_bound else round(100 * rate)}%"


def _describe_recall(detection: Detection) -> str:
    cases = f"{detection.rare_cases:,} case{'s' * (detection.rare_cases > 1)}"
    reviewed = f", leaving {detection.rare_reviewed:,} to review" if detection.rare_reviewed else ""
    return f"finds {detection.rare_found:,} of the {cases} of {_quote(str(detection.rare))}{reviewed}"


def _describe_share(figures: QuestionMetrics, is_agreement: bool) -> str:
    if figures.threshold is None:
        handled = "that its costs act on"
    else:
        handled = f"with a probability of {figures.threshold:g} or more"
    recall = f", and {_describe_recall(figures.detection)}" if figures.detection.rare else ""
    if not figures.highest_error_rate:
        return (
            f"It handles none of the {figures.questions:,} by itself{recall}: there is no answer {handled}."
        )
    share = figures.handled / figures.questions
    shown = "over 99%" if 0.99 < share < 1 else "under 1%" if share < 0.01 else f"{share:.0%}"
    errors = _format_rate(figures.handled_wrongly / figures.handled) if figures.handled_wrongly else "none"
    how = "unlike the teacher" if is_agreement else "wrongly"
    worst = _format_rate(figures.highest_error_rate, is_bound=True)
    answers = f"the {figures.handled:,} answers" if figures.handled > 1 else "the one answer"
    return (
        f"It handles {shown} by itself, {errors} of those {how} (at worst {worst}){recall}. "
        f"That counts {answers} {handled}."
    )


def describe_handling(figures: QuestionMetrics, is_agreement: bool) -> str:
    """Returns what follows the question's name. A model that may only ever give one answer claims nothing."""
    detection = figures.detection
    commonest = _quote(detection.commonest)
    if not detection.other_cases:
        others = _quote(*detection.unmeasured) or "any other answer"
        return f"Every case is {commonest}, so whether it finds {others} was not measured."
    if not detection.is_measured:
        sentence = (
            f"It {_describe_recall(detection)}, and nearly every case is {commonest}. So few cannot measure "
            "whether it finds the rarer answers."
        )
    elif detection.gives_one_answer:
        sentence = f"It nearly always answers {_quote(detection.usual)}, and {_describe_recall(detection)}."
    else:
        sentence = _describe_share(figures, is_agreement)
    if detection.unmeasured:
        sentence += f" No case is {_quote(*detection.unmeasured)}, so that was not measured."
    return sentence


def describe_baselines(figures: QuestionMetrics) -> str:
    """Returns a sentence on each baseline that wins, or else on the nearest if that is within noise."""
    ranked = sorted(figures.baselines.items(), key=lambda pair: pair[1].lead)
    shown = [pair for pair in ranked if pair[1].lead < 0] or [
        pair for pair in ranked if pair[1].is_within_noise
    ][:1]
    sentences = []
    for name, gap in shown:
        rival, own, theirs = _BASELINES[name], f"{gap.model_accuracy:.1%}", f"{gap.accuracy:.1%}"
        if gap.lead < 0:
            noise = ", though that gap is within noise" if gap.is_within_noise else ""
            sentences.append(f"{rival.capitalize()} beats it, with {theirs} against {own}{noise}.")
        elif gap.lead > 0:
            sentences.append(f"Its lead over {rival}, {own} against {theirs}, is within noise.")
        else:
            sentences.append(f"It ties with {rival}, at {own}.")
    return " ".join(sentences)


def describe_questions(result: Evaluation) -> Iterator[str]:
    """Yields a line on each question, then those on their baselines, and then the promises."""
    for name, figures in result.by_question.items():
        yield f"{name}: {describe_handling(figures, bool(result.agreement_with))}"
    for name, figures in result.by_question.items():
        if remark := describe_baselines(figures):
            yield f"{name}: {remark}"
    yield from result.promises
