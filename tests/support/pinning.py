"""Comparing behaviour with what tests/pins holds. After a deliberate change, run with WRITE_PINS=1."""

import json
import os
from pathlib import Path

PINS = Path(__file__).parents[1] / "pins"
# Under these keys, the names come from the data.
_BY_NAME = (
    "by_question",
    "tasks",
    "types",
    "option_counts",
    "state_lengths",
    "actions",
    "profiles",
    "unmatched",
)


def pinned_text(name, text):
    if os.environ.get("WRITE_PINS"):
        (PINS / name).parent.mkdir(exist_ok=True)
        (PINS / name).write_text(text)
    return (PINS / name).read_text()


def pinned(name, values):
    """Returns the stored values, by name."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
    return json.loads(pinned_text(f"{name}.json", f"{{\n{lines}\n}}\n"))


def _leaves(value, path):
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _leaves(inner, [*path, "*" if path and path[-1] in _BY_NAME else key])
    elif isinstance(value, list) and value:
        for inner in value:
            yield from _leaves(inner, [*path, "[]"])
    else:
        yield f"{'.'.join(path)}: {type(value).__name__}\n"


def assert_pinned_json(command, result):
    """Every key and the type of its value. The values themselves vary with the processor and the clock."""
    shape = "".join(sorted(set(_leaves(result, []))))
    assert shape == pinned_text(f"json/{command}.txt", shape)
