"""Now and then acting on another answer than the best, so that the log learns how the others would do."""

import random

from branchwise.contract.answers import Wire, probabilities_of, top_of

# Answers that the model all but rules out are never tried.
MIN_PLAUSIBLE = 0.02


def explore(answer: Wire, rate: float, rng: random.Random) -> dict[str, float]:
    """Sets the answer's action, and returns the chance that each action had.

    One that is no answer, such as review, is never replaced.
    """
    chances = probabilities_of(answer)
    usual = action_of(answer)
    others = [name for name, chance in chances.items() if chance >= MIN_PLAUSIBLE and name != usual]
    propensities = {usual: 1.0}
    if rate and usual in chances and others:
        propensities = {usual: 1 - rate} | dict.fromkeys(others, rate / len(others))
    (answer["x_action"],) = rng.choices(list(propensities), list(propensities.values()))
    for key in ("x_warnings", "x_model", "x_escalated"):  # which follow the action
        if key in answer:
            answer[key] = answer.pop(key)
    return propensities


def action_of(answer: Wire) -> str:
    return str(answer["x_action"]) if "x_action" in answer else top_of(answer)[0]
