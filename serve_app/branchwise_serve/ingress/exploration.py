"""Now and then acting on another answer than the best, so that the log learns how the others would do."""

import random

from branchwise.contract.answers import Wire, find_top, get_probabilities

# Answers that the model all but rules out are never tried.
MIN_PLAUSIBLE = 0.02


def explore(answer: Wire, rate: float, rng: random.Random) -> dict[str, float]:
    """Sets the answer's action, and returns the chance that each action had.

    One that is no answer, such as review, is never replaced.
    """
    chances = get_probabilities(answer)
    usual = get_action(answer)
    others = [name for name, chance in chances.items() if chance >= MIN_PLAUSIBLE and name != usual]
    propensities = {usual: 1.0}
    if rate and usual in chances and others:
        propensities = {usual: 1 - rate} | dict.fromkeys(others, rate / len(others))
    (answer["x_action"],) = rng.choices(list(propensities), list(propensities.values()))
    for key in ("x_warnings", "x_model", "x_escalated"):  # which follow the action
        if key in answer:
            answer[key] = answer.pop(key)
    return propensities


def get_action(answer: Wire) -> str:
    return str(answer["x_action"]) if "x_action" in answer else find_top(answer)[0]
