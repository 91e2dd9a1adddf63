"""`make bench-data`: ingest and `score` as whole commands, against another checkout and against `Decider`.

It exits with status 1 if a target is missed.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas
import psutil
import pyarrow.parquet

from fixed_cost import COMMAND, PACKAGES, ROOT
from timing import verdict
from workloads import words

QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Which team?",
        "criteria": dict.fromkeys(["billing", "shipping", "account"]),
    },
    "urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["low", "medium", "high"]},
    "refund": {"type": "noul", "instructions": "Is a refund wanted?"},
}
MIN_INGEST_SPEEDUP = 4
MAX_TIME = 12
MAX_MEMORY = 1.1
MIN_SHARE_OF_DECIDER = 0.7
MAX_SMALL_TIME = 1 / 3
MAX_GAP = 1e-5
SMALL_ROWS = 1000
WARMING_ROWS = 1000


class Timed(NamedTuple):
    seconds: float
    peak_mib: float
    """The most that was resident in the command's own process."""
    result: dict[str, Any]


def call(checkout: Path, *arguments: Any) -> Timed:
    path = os.pathsep.join(str(checkout.resolve() / package) for package in PACKAGES)
    command = [*COMMAND, *map(str, arguments), "--json"]
    peak = 0
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": path}) as process:
        driver = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, driver.memory_info().rss)
            time.sleep(0.05)
        seconds = time.perf_counter() - started
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed in {checkout}.")
        return Timed(seconds, peak / 2**20, json.loads(process.communicate()[0]))


def write_tickets(folder: Path, rows: int) -> Path:
    """Returns their recipe. Where it is to be ingested, the Choice takes its options from the labels."""
    rng = random.Random(rows)
    seen = set()
    with (folder / "tickets.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", *QUESTIONS])
        for number in range(rows):
            labels = (rng.choice(list(q.get("criteria", ["yes", "no"]))) for q in QUESTIONS.values())
            text = words(rng, rng.randint(10, 40))
            seen.add(hash(text))
            writer.writerow([number, text, *labels])
    assert len(seen) == rows, "no two texts are alike"
    questions = {name: question | {"label": name} for name, question in QUESTIONS.items()}
    source = {"files": "tickets.csv", "state": "text", "questions": questions}
    (folder / "recipe.yaml").write_text(json.dumps({"name": "bench", "sources": [source]}))
    return folder / "recipe.yaml"


def ingest(checkout: Path, recipe: Path, rows: int) -> Timed:
    with tempfile.TemporaryDirectory() as out:
        timed = call(checkout, "ingest", recipe, "sources.0.questions.team.criteria=null", "--out", out)
    assert sum(timed.result["counts"].values()) == rows
    print(f"{checkout}: {rows:,} rows in {timed.seconds:.1f} s and {timed.peak_mib:.0f} MiB", flush=True)
    return timed


def race_ingest(folder: Path, arguments: argparse.Namespace) -> Iterator[bool]:
    ingest(ROOT, write_tickets(folder, 100), 100)  # which downloads the tokenizer
    recipe = write_tickets(folder, arguments.rows)
    own, other = (ingest(checkout, recipe, arguments.rows) for checkout in (ROOT, arguments.against))
    assert all(own.result[key] == other.result[key] for key in ("counts", "tokens", "labels"))
    yield verdict("Ingest, rows a second", [other.seconds / own.seconds], MIN_INGEST_SPEEDUP)


def grow_ingest(folder: Path, arguments: argparse.Namespace) -> Iterator[bool]:
    sizes = (100, arguments.rows // 10, arguments.rows)
    _, small, large = (ingest(ROOT, write_tickets(folder, rows), rows) for rows in sizes)
    yield verdict("Ten times the rows, time", [large.seconds / small.seconds], max_value=MAX_TIME)
    yield verdict("The driver's memory", [large.peak_mib / small.peak_mib], max_value=MAX_MEMORY)


def vary_case(texts: list[str]) -> Iterator[str]:
    """Yields the texts again and again, with other letters in upper case, so that no cache knows a copy."""
    seen = set()
    for number in count():
        for text in texts:
            bits = iter(f"{number:b}"[::-1])
            copy = "".join(
                each.swapcase() if each.isalpha() and next(bits, "0") == "1" else each for each in text
            )
            if copy not in seen:
                seen.add(copy)
                yield copy


def write_messages(folder: Path, data: Path, rows: int) -> tuple[Path, pandas.DataFrame]:
    """Writes Banking77's test rows, in as many copies as it takes."""
    texts = (
        pandas.read_csv(data / "banking77" / "test.csv")["text"].str.strip().sample(frac=1, random_state=0)
    )
    frame = pandas.DataFrame({"text": islice(vary_case(texts.tolist()), rows)})
    frame.to_csv(folder / "messages.csv", index_label="id")
    return folder / "messages.csv", frame


def score(checkout: Path, model: str, file: Path) -> tuple[float, pandas.DataFrame]:
    with tempfile.TemporaryDirectory() as out:
        timed = call(checkout, "score", model, file, "--out", out)
        assert not timed.result["failed"]
        print(f"{checkout}: {timed.result['rows']:,} rows in {timed.seconds:.1f} s", flush=True)
        names = pyarrow.parquet.read_schema(min(Path(out).glob("*.parquet"))).names
        return timed.seconds, pandas.read_parquet(out, columns=[name for name in names if ".p." in name])


def race_score(folder: Path, arguments: argparse.Namespace) -> Iterator[bool]:
    """`Decider` is loaded and warm, and is timed on a DataFrame before the job and after it."""
    from branchwise import Decider

    file, frame = write_messages(folder, arguments.data, arguments.rows)
    decider = Decider.load(arguments.model)
    decider.decide_many(frame.tail(WARMING_ROWS) + " ?")
    size = min(arguments.decider_rows, len(frame)) // 2
    seconds = 0.0
    answers = []
    for start in (0, size):
        if answers:
            job_seconds, scores = score(ROOT, arguments.model, file)
        started = time.perf_counter()
        answers.append(decider.decide_many(frame.iloc[start : start + size]))
        seconds += time.perf_counter() - started
    rate, own_rate = len(frame) / job_seconds, 2 * size / seconds
    gap = (pandas.concat(answers)[scores.columns] - scores.head(2 * size)).abs().max(axis=None)
    print(f"score {rate:,.0f} rows/s, Decider {own_rate:,.0f}. Probabilities differ by at most {gap:.1e}")
    yield verdict("score, rows a second", [rate / own_rate], MIN_SHARE_OF_DECIDER)
    yield gap <= MAX_GAP


def race_small_score(folder: Path, arguments: argparse.Namespace) -> Iterator[bool]:
    file, _ = write_messages(folder, arguments.data, SMALL_ROWS)
    ratios = []
    for _ in range(arguments.repeats):
        (own, scores), (other, expected) = (
            score(each, arguments.model, file) for each in (ROOT, arguments.against)
        )
        assert (scores - expected).abs().max(axis=None) <= MAX_GAP
        ratios.append(own / other)
    yield verdict(f"score on {SMALL_ROWS:,} rows, time", ratios, max_value=MAX_SMALL_TIME)


# Each with the options that it needs.
PARTS = {
    "growth": (grow_ingest, ()),
    "ingest": (race_ingest, ("against",)),
    "score": (race_score, ("model", "data")),
    "small-score": (race_small_score, ("model", "data", "against")),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="Default: every part whose options are given.")
    parser.add_argument("--against", type=Path, metavar="FOLDER", help="The other checkout.")
    parser.add_argument("--model", help="A Banking77 version. For small-score, both checkouts must read it.")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="It holds banking77/test.csv.")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument(
        "--decider-rows", type=int, default=200_000, help="How many of them Decider is timed on."
    )
    parser.add_argument("--repeats", type=int, default=3, help="For small-score.")
    arguments = parser.parse_args()
    verdicts: list[bool] = []
    for name in [arguments.only] if arguments.only else PARTS:
        part, needs = PARTS[name]
        if lacking := [f"--{option}" for option in needs if not getattr(arguments, option)]:
            print(f"{name} needs {' and '.join(lacking)}.")
            verdicts.append(not arguments.only)
            continue
        with tempfile.TemporaryDirectory() as folder:
            verdicts += part(Path(folder), arguments)
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
