"""States and options as the plain text that an encoder and the words read. It imports no torch.

Checkpoints are trained on these exact texts. Any change needs a new template version.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from branchwise.contract.json import as_text
from branchwise.contract.requests import Choice
from branchwise.model.columns import StateColumn, split_state

NO_COLUMNS: Mapping[str, float] = {}


def as_prose(content: Any) -> str:
    """Writes JSON as lines of `key: value`. Encoders were trained on sentences, and brackets are noise."""
    if isinstance(content, str):
        return content
    if isinstance(content, dict):
        return "\n".join(f"{key}: {as_prose(value)}" for key, value in content.items())
    if isinstance(content, list):
        return "\n".join(map(as_prose, content))
    return as_text(content)


def read_prose(
    states: Sequence[Any], columns: Mapping[str, StateColumn]
) -> tuple[list[str], list[Mapping[str, float]]]:
    """Returns each state's text, and the features of its columns."""
    texts = list(states)
    features = [NO_COLUMNS] * len(texts)
    for row, state in enumerate(states):
        if not isinstance(state, str):
            rest, features[row] = split_state(state, columns)
            texts[row] = as_prose(rest)
    return texts, features


def choice_options(question: Choice) -> Iterator[str]:
    for name, description in question.criteria.items():
        spoken = name.replace("_", " ")
        yield spoken if description is None else f"{spoken}: {as_prose(description)}"
