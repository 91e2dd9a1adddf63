"""`make bench-data`: how ingest grows with its rows, and `score` against `Decider`.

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
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet

from branchwise_pipelines.recipe.schema import SMALL_BACKBONE
from workloads import words

COMMAND = [sys.executable, "-m", "branchwise_cli"]
QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Which team?",
        "criteria": dict.fromkeys(["billing", "shipping", "account"]),
    },
    "urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["low", "medium", "high"]},
    "refund": {"type": "noul", "instructions": "Is a refund wanted?"},
}
MAX_TIME = 12
MAX_MEMORY = 1.1
MIN_THROUGHPUT = 0.85
MAX_GAP = 1e-5
ROWS_PER_FILE = 100
ACTORS = 2


def write_tickets(folder: Path, rows: int) -> Path:
    """Returns their recipe. Where it is to be ingested, the Choice takes its options from the labels."""
    rng = random.Random(rows)
    with (folder / "tickets.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", *QUESTIONS])
        for number in range(rows):
            labels = (rng.choice(list(q.get("criteria", ["yes", "no"]))) for q in QUESTIONS.values())
            writer.writerow([number, words(rng, rng.randint(10, 40)), *labels])
    questions = {name: question | {"label": name} for name, question in QUESTIONS.items()}
    source = {"files": "tickets.csv", "state": "text", "questions": questions}
    (folder / "recipe.yaml").write_text(json.dumps({"name": "bench", "sources": [source]}))
    return folder / "recipe.yaml"


def ingest(folder: Path, rows: int) -> tuple[float, float]:
    """The command's seconds, and its own process's peak resident MiB."""
    arguments = ["ingest", write_tickets(folder, rows), "sources.0.questions.team.criteria=null", "--json"]
    started = time.perf_counter()
    peak = 0
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE) as command:
        driver = psutil.Process(command.pid)
        while command.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, driver.memory_info().rss)
            time.sleep(0.05)
        took = time.perf_counter() - started
        result = json.loads(command.communicate()[0])
    assert sum(result["counts"].values()) == rows
    print(f"{rows:>12,} rows {took:7.1f} s {peak / 2**20:7.0f} MiB")
    return took, peak / 2**20


def ingest_growth(folder: Path, rows: int) -> dict[str, bool]:
    (_, _), (small_time, small_memory), (large_time, large_memory) = (
        ingest(folder, n) for n in (100, rows // 10, rows)
    )
    time_ratio = large_time / small_time
    memory_ratio = large_memory / small_memory
    return {
        f"10x the rows take {time_ratio:.1f}x the time (at most {MAX_TIME})": time_ratio <= MAX_TIME,
        f"and {memory_ratio:.2f}x the driver's memory (at most {MAX_MEMORY})": memory_ratio <= MAX_MEMORY,
    }


def score_against_decider(folder: Path, rows: int) -> dict[str, bool]:
    """`Decider` does half the rows before the job and half after it, which evens out a drifting machine."""
    from branchwise import Decider

    recipe = write_tickets(folder, rows)
    model = f"base:{SMALL_BACKBONE}"
    out = folder / "scores"
    with (folder / "tickets.csv").open() as file:
        requests = [{"state": row["text"], "questions": QUESTIONS} for row in csv.DictReader(file)]
    decider = Decider.load(model)
    responses = []
    decider_seconds = 0.0
    decider.decide({"state": "warm", "questions": QUESTIONS})
    arguments = [
        "score",
        model,
        folder / "tickets.csv",
        "--recipe",
        recipe,
        "--out",
        out,
        "--rows-per-file",
        ROWS_PER_FILE,
    ]
    for half in (requests[: rows // 2], requests[rows // 2 :]):
        if responses:
            subprocess.run([*COMMAND, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
        started = time.perf_counter()
        responses += decider.decide_many(half)
        decider_seconds += time.perf_counter() - started

    # It has started once its first file is there. The other actor's chunk in hand is not counted either.
    first = min(part.stat().st_mtime for part in out.glob("*.parquet"))
    rate = (rows - ACTORS * ROWS_PER_FILE) / ((out / "_SUCCESS").stat().st_mtime - first)
    own_rate = rows / decider_seconds
    print(f"score {rate:.2f} rows/s, Decider {own_rate:.2f} rows/s")
    gap = 0.0
    for row, response in zip(pyarrow.parquet.read_table(out).to_pylist(), responses, strict=True):
        team, urgency, refund = response["answers"].values()
        expected = [*team["probabilities"].values(), *urgency["probabilities"].values(), refund["noul"]]
        found = [*(value for name, value in row.items() if ".p." in name), row["refund"]]
        gap = max(gap, *(abs(one - other) for one, other in zip(found, expected, strict=True)))
    return {
        f"score reaches {rate / own_rate:.0%} of Decider (at least {MIN_THROUGHPUT:.0%})": rate
        >= MIN_THROUGHPUT * own_rate,
        f"and differs by {gap:.1e} (at most {MAX_GAP})": gap <= MAX_GAP,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["ingest", "score"])
    parser.add_argument("--ingested-rows", type=int, default=1_000_000)
    parser.add_argument("--scored-rows", type=int, default=800)
    arguments = parser.parse_args()
    verdicts = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BRANCHWISE_HOME"] = folder
        if arguments.only != "score":
            verdicts |= ingest_growth(Path(folder), arguments.ingested_rows)
        if arguments.only != "ingest":
            verdicts |= score_against_decider(Path(folder), arguments.scored_rows)
    for verdict, is_met in verdicts.items():
        print(f"{verdict}: {'met' if is_met else 'MISSED'}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
