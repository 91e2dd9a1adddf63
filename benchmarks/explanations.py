"""`make bench-explain`: whether `x_explain` names what decided an answer, and what it costs.

The models are those of `init`'s unedited recipe. It exits with status 1 if a target is missed.
"""

import argparse
import random
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas

from branchwise import Decider
from branchwise.contract.answers import find_top, get_probabilities
from defaults import JOBS, judge
from optimised import WORK, optimise_default, train_default
from timing import seconds

RANDOM_DRAWS = 3
Run = tuple[int, int]


def explain(model: str, texts: Sequence[str]) -> list[dict[str, Any]]:
    """Returns each text's one answer, and prints the cost of asking one at a time."""
    times, responses = [], []
    for is_explained in (False, True):
        decider = Decider.load(model)
        requests = [{"state": text, "x_ask": "all", "x_explain": is_explained} for text in texts]
        responses.clear()
        times.append(seconds(lambda one=decider, own=requests: responses.extend(map(one.decide, own))))
    answers = [answer for response in responses for answer in response["answers"].values()]
    empty = fmean(not answer["x_explanation"] for answer in answers)
    cost = f"{1000 * times[1] / len(texts):.0f} ms, or {times[1] / times[0]:.1f} plain answers"
    print(f"  An explanation takes {cost}, and {empty:.1%} of {len(texts):,} name nothing")
    return answers


def needle(model: str, data: Path) -> Iterator[bool]:
    print("needle")
    rows = pandas.read_csv(data / JOBS["needle"].test, dtype=str, na_filter=False)
    rows = rows[rows["legal"].str.lower().isin(["yes", "true", "1"])]
    inside = []
    for row, answer in zip(rows.itertuples(), explain(model, rows["text"].tolist()), strict=True):
        if answer["noul"] > 0.5:
            start = row.text.index(row.sentence)
            first = answer["x_explanation"][:1]
            inside.append(
                any(start <= one["start"] and one["end"] <= start + len(row.sentence) for one in first)
            )
    line = (
        f"  The first span is wholly in the deciding sentence for {fmean(inside):.1%} of {len(inside)} rows"
    )
    yield judge(line, "90%", fmean(inside) >= 0.9)


def _remove(words: Sequence[str], runs: Sequence[Run]) -> str:
    gone = {index for start, end in runs for index in range(start, end)}
    return " ".join(word for index, word in enumerate(words) if index not in gone)


def _draw_runs(runs: Sequence[Run], num_words: int, rng: random.Random) -> list[Run]:
    """Returns runs of the same lengths, at random places where they do not overlap."""
    pieces = [end - start for start, end in runs]
    pieces += [0] * (num_words - sum(pieces))
    rng.shuffle(pieces)
    drawn, start = [], 0
    for length in pieces:
        drawn.append((start, start + length))
        start += length or 1
    return drawn


def banking77(model: str, data: Path, count: int) -> Iterator[bool]:
    texts = pandas.read_csv(data / JOBS["banking77"].test)["text"].sample(count, random_state=0).tolist()
    rng = random.Random(0)
    decider = Decider.load(model)
    named, drawn, shares = [], [], []
    for text, answer in zip(texts, explain(model, texts), strict=True):
        words = text.split()
        bounds = [(span["start"], span["end"]) for span in answer["x_explanation"]]
        runs = [(len(re.findall(r"\S+\s", text[:start])), len(text[:end].split())) for start, end in bounds]
        draws = [_draw_runs(runs, len(words), rng) for _ in range(RANDOM_DRAWS)]
        top, p = find_top(answer)
        responses = decider.decide_many([_remove(words, own) for own in (runs, *draws)])
        first, *others = (p - get_probabilities(one["answers"]["category"])[top] for one in responses)
        named.append(first)
        drawn.append(fmean(others))
        shares.append(sum(end - start for start, end in runs) / len(words))
    print(f"  The spans hold {fmean(shares):.0%} of the words")
    ratio = fmean(named) / fmean(drawn)
    line = f"  Without them the answer falls by {fmean(named):.3f}, against {fmean(drawn):.3f}: {ratio:.1f}x"
    yield judge(line, "3x", ratio >= 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds a folder for each data set")
    parser.add_argument("--rows", type=int, default=1000, help="of Banking77's test split")
    parser.add_argument("--work", type=Path, default=WORK, help="keeps the models")
    arguments = parser.parse_args()
    data, work = arguments.data.resolve(), arguments.work.resolve()
    verdicts = list(needle(train_default("needle", data, work)["checkpoint"], data))
    print("banking77")
    verdicts += banking77(train_default("banking77", data, work)["checkpoint"], data, arguments.rows)
    print("banking77, after `models optimize`")
    verdicts += banking77(optimise_default("banking77", data, work), data, arguments.rows)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
