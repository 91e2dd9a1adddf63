"""Which answers were warned of as guesses. Those train nothing, from a teacher or from a decision log."""

from collections.abc import Collection, Iterable

from branchwise.contract.trained import loosely

OUT_OF_SCOPE_NAMES = frozenset({"outofscope", "oos", "offtopic", "outofdomain"})
# They are about the action, or about an answer's name.
HARMLESS_WARNINGS = frozenset({"costs_lost", "merged_option"})


def find_guess_warnings(
    on_answer: Iterable[str],
    on_state: Iterable[str],
    *,
    is_escalated: bool,
    top: str,
    out_of_scope: Collection[str] = (),
) -> list[str]:
    """Returns the types of those warnings that make an answer a guess. `top` is its likeliest outcome."""
    warnings = set(on_answer) - HARMLESS_WARNINGS
    if not is_escalated:  # or else the state was strange to the small model, which did not answer
        warnings.update(on_state)
    if top in out_of_scope or loosely(top) in OUT_OF_SCOPE_NAMES:
        warnings.discard("off_topic")  # it only confirms this answer
    return sorted(warnings)
