"""A question's figures in plain words."""

from branchwise.lifecycle.results.evaluation import QuestionMetrics

CROSS_VALIDATED = (
    "The figures are cross-validated: each training record was answered by a fit that had not seen it."
)


def _format_rate(rate: float) -> str:
    """Returns a rate as people say it. "1 in 2" would blur a high one."""
    return f"1 in {1 / rate:,.0f}" if rate < 0.2 else f"{rate:.0%}"


def describe_handling(figures: QuestionMetrics, is_agreement: bool) -> str:
    """Returns what follows the question's name."""
    if figures.threshold is None:
        handled = "that its costs act on"
    else:
        handled = f"with a probability of {figures.threshold:g} or more"
    if not figures.handled:
        return f"It handles none of the {figures.questions:,} by itself: there is no answer {handled}."
    share = figures.handled / figures.questions
    shown = "over 99%" if 0.99 < share < 1 else "under 1%" if share < 0.01 else f"{share:.0%}"
    errors = _format_rate(figures.handled_wrongly / figures.handled) if figures.handled_wrongly else "none"
    how = "unlike the teacher" if is_agreement else "wrongly"
    answers = f"Those are the {figures.handled:,} answers" if figures.handled > 1 else "That is one answer"
    return f"It handles {shown} by itself, and {errors} of those {how}. {answers} {handled}."
