"""A question's figures in plain words."""

from branchwise.lifecycle.results.evaluation import QuestionMetrics


def _one_in(rate: float) -> str:
    """Returns a rate as people say it. "1 in 2" would blur a high one."""
    return f"1 in {1 / rate:,.0f}" if rate < 0.2 else f"{rate:.0%}"


def handling_of(figures: QuestionMetrics, is_agreement: bool) -> str:
    """Returns a sentence that follows the question's name."""
    condition = (
        "With its costs" if figures.threshold is None else f"From a probability of {figures.threshold:g}"
    )
    if not figures.handled:
        return f"{condition}, it handles none of the {figures.questions:,} by itself."
    share = figures.handled / figures.questions
    shown = "over 99%" if 0.99 < share < 1 else "under 1%" if share < 0.01 else f"{share:.0%}"
    errors = _one_in(figures.handled_wrongly / figures.handled) if figures.handled_wrongly else "none"
    how = "unlike the teacher" if is_agreement else "wrongly"
    counts = f"{figures.handled_wrongly:,} of {figures.handled:,}"
    return f"{condition}, it handles {shown} by itself, and {errors} of those {how} ({counts})."
