"""The row function of deal_or_no_deal.yaml, whose lines are in a format of their own."""

import re
from typing import Any

LINE = re.compile(
    r"(?P<own>(?:\d+ ){6})(?P<talk>.*?)(?:YOU|THEM): <selection>"
    r".* reward=(?P<reward>.+) (?P<entries>agree|disagree) (?P<other>[\d ]+)"
)


def parse(row: dict[str, Any]) -> dict[str, Any]:
    """All from <selection> on is the outcome, and the other side's values are secret: neither is shown."""
    parts = LINE.fullmatch(row["line"])
    if not parts:
        raise ValueError("not a dialogue with a selection and a reward")
    numbers = parts["own"].split()
    items = zip(("books", "hats", "balls"), numbers[::2], numbers[1::2], strict=True)
    turns = [turn.strip() for turn in parts["talk"].split("<eos>") if turn.strip()]
    # "agree" only says that the two entries match, and both may have entered "no agreement".
    is_deal = parts["reward"].isdigit() and parts["entries"] == "agree"
    sides = sorted([parts["own"].strip(), parts["other"]])
    return {
        "items": ", ".join(f"{count} {name} worth {value} each to YOU" for name, count, value in items),
        "turns": turns,
        "dialogue": " / ".join([*sides, *(turn.partition(": ")[2] for turn in turns)]),
        "deal": is_deal,
        "points": int(parts["reward"]) if is_deal else 0,
    }
