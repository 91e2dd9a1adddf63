"""What client libraries put around a caller's question or state, and which a trained model never saw."""

from collections.abc import Collection
from typing import Any

# With any other key, such as `option` or `premise`, pydantic-ai asks something other than `question`.
_QUESTION_KEYS = {"field", "question", "goal", "background"}
_STATE_KEYS = {"instructions", "input_fields", "inputs"}


def unwrap_question(instructions: Any) -> Any:
    """Returns the question inside pydantic-ai's instructions, and any others as they are."""
    if isinstance(instructions, dict) and {"question"} < instructions.keys() <= _QUESTION_KEYS:
        return instructions["question"]
    return instructions


def unwrap_state(state: Any, trained_keys: Collection[str]) -> Any:
    """Returns the inputs inside DSPy's state, unless the model trained on such states."""
    if not isinstance(state, dict) or state.keys() - {"demos"} != _STATE_KEYS:
        return state
    inputs = state["inputs"]
    if "input_fields" in trained_keys or not (isinstance(inputs, dict) and inputs):
        return state
    (name, value), *others = inputs.items()
    is_whole_state = not others and name not in trained_keys and isinstance(value, str | dict | list)
    return value if is_whole_state else inputs


def find_inputs(state: Any, unwrapped: Any) -> tuple[str, ...]:
    """Returns the keys that lead from a state to what `unwrap_state` made of it."""
    if unwrapped is state:
        return ()
    return ("inputs",) if unwrapped is state["inputs"] else ("inputs", *state["inputs"])
