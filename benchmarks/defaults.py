"""`make bench-defaults`: `init`'s unedited recipe against scikit-learn's regressions, on the same rows.

`init` is given only the labels and the test file. It exits with status 1 if a target is missed.
"""

import argparse
import csv
import hashlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import pandas
import psutil

from workloads import VOCABULARY

BASELINES = Path(__file__).with_name("baselines.py")
COMMAND = [sys.executable, "-m", "branchwise_cli"]
OURS = "Branchwise"
SEEDS = (0, 1, 2)
MAX_BELOW_A_BASELINE = 0.01
MAX_GROWTH = 12


@dataclass(frozen=True)
class Job:
    """One row of the table."""

    train: str
    test: str
    targets: dict[str, float | None]
    """The labels, each with the accuracy that it must reach, if any."""
    state: Sequence[str] = ("text",)
    """The columns that the baselines read."""
    layout: dict[str, Any] = field(default_factory=dict)
    """What pandas must be told of the files."""
    labels_an_answer: int | None = None
    """If set, the other training rows' labels are blank."""
    max_ece: float | None = None
    must_be_quick: bool = False
    is_a_table: bool = False


def make_job(folder: str, targets: dict[str, float | None], suffix: str = "csv", **others: Any) -> Job:
    return Job(f"{folder}/train.{suffix}", f"{folder}/test.{suffix}", targets, **others)


TABS = {"sep": "\t", "quoting": csv.QUOTE_NONE}
PASSENGER = ["Pclass", "Sex", "Age", "SibSp", "Parch", "Fare", "Embarked"]
JOBS = {
    "banking77": make_job("banking77", {"category": 0.94}, max_ece=0.015, must_be_quick=True),
    "banking77-few": make_job("banking77", {"category": 0.87}, labels_an_answer=10),
    "smart_home": make_job("smart_home", {"scenario": 0.935, "action": 0.88}, state=["command"]),
    "complaints": Job("complaints/month1.csv", "complaints/month3_old_names.csv", {"product": 0.825}),
    "sixty": Job("complaints/sixty.csv", "complaints/month3_old_names.csv", {"product": 0.76}),
    "needle": make_job("needle", {"legal": 0.95}),
    "titanic": make_job("titanic", {"Survived": 0.81}, state=PASSENGER, is_a_table=True),
    "ag_news": make_job("ag_news", {"label": None}, state=["description"]),
    "sms_spam": make_job("sms_spam", {"column1": None}, "tsv", layout=TABS | {"names": ["column1", "text"]}),
    "sst5": make_job("sst5", {"label": None}, "txt", layout=TABS | {"names": ["label", "text"]}),
    # Its four commonest labels in training. On the rare ones, always saying no is hard to beat.
    "goemotions": make_job("goemotions", dict.fromkeys(["neutral", "approval", "annoyance", "disapproval"])),
}


class Figures(NamedTuple):
    by_label: dict[str, dict[str, float]]
    """Each label's `accuracy` and `ece`."""
    seconds: float


def run_timed(command: Sequence[object], **variables: str) -> tuple[str, float]:
    """Returns what a command printed, and its seconds."""
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout, time.perf_counter() - started


def judge(line: str, target: str, is_met: bool) -> bool:
    print(f"{line}. Target {target}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def write_recipe(folder: Path, train: Path, labels: Sequence[str], *flags: object) -> tuple[Path, float]:
    recipe, seconds = run_timed([*COMMAND, "init", train, *(f"--label={label}" for label in labels), *flags])
    (folder / "recipe.yaml").write_text(recipe)
    return folder / "recipe.yaml", seconds


def run_baseline(name: str, rows: str, work: Path) -> Figures:
    """Returns a baseline's figures, which are computed once for the same rows and the same script."""
    file = work / f"{hashlib.sha256((name + rows + BASELINES.read_text()).encode()).hexdigest()[:16]}.json"
    if not file.exists():
        (work / "rows.json").write_text(rows)
        command = [sys.executable, BASELINES, name, work / "rows.json"]
        printed, seconds = run_timed(command, HF_HUB_DISABLE_TELEMETRY="1")
        file.write_text(json.dumps([json.loads(printed), seconds]))
    return Figures(*json.loads(file.read_text()))


def compare(job: Job, data: Path, work: Path, seed: int) -> tuple[dict[str, Figures], list[str]]:
    """Returns each contender's figures, and the rules of the gate that ours fails."""
    labels = list(job.targets)
    train, test = (
        pandas.read_csv(data / name, dtype=str, na_filter=False, **job.layout)
        for name in (job.train, job.test)
    )
    with tempfile.TemporaryDirectory(dir=work) as scratch:  # a new home, so that nothing is reused
        file = data / job.train
        if job.labels_an_answer:
            kept = train.groupby(labels).sample(job.labels_an_answer, random_state=seed)
            train.loc[~train.index.isin(kept.index), labels] = ""
            train.to_csv(file := Path(scratch, "train.csv"), index=False)
            train = kept
        recipe, drafting = write_recipe(Path(scratch), file, labels, "--test", data / job.test)
        printed, seconds = run_timed([*COMMAND, "run", recipe, "--json"], BRANCHWISE_HOME=f"{scratch}/home")
    result = json.loads(printed)
    if result["questions"] != len(test) * len(labels):
        sys.exit(
            f"{job.test} has {len(test) * len(labels)} answers, and {result['questions']} were measured."
        )
    figures = {
        OURS: Figures({label: result["by_question"][label.lower()] for label in labels}, drafting + seconds)
    }
    both = pandas.concat([train, test])
    states = both[list(job.state)].to_dict("records")
    rows = json.dumps({"training": len(train), "states": states, "labels": both[labels].to_dict("list")})
    for name in ("TF-IDF", "frozen encoder", *["columns"] * job.is_a_table):
        figures[name] = run_baseline(name, rows, work)
    return figures, result["failed_rules"]


def report(name: str, job: Job, data: Path, work: Path, leads: list[float]) -> Iterator[bool]:
    """Prints a row, and yields its verdicts. Our lead over the better baseline is added to `leads`."""
    runs = [compare(job, data, work, seed) for seed in (SEEDS if job.labels_an_answer else SEEDS[:1])]
    seconds = {who: fmean(figures[who].seconds for figures, _ in runs) for who in runs[0][0]}
    print(f"\n{name}" + f", the mean of {len(runs)} seeds" * (len(runs) > 1))
    gaps = []
    for label, target in job.targets.items():
        accuracy, ece = (
            {who: fmean(figures[who].by_label[label][metric] for figures, _ in runs) for who in seconds}
            for metric in ("accuracy", "ece")
        )
        for who in seconds:
            print(f"  {label:<12}{who:<16}{accuracy[who]:.4f}  ECE {ece[who]:.4f}  {seconds[who]:6.1f} s")
        ours = accuracy.pop(OURS)
        gaps.append(ours - max(accuracy.values()))
        line = f"  {label}: {gaps[-1]:+.4f} against the better baseline"
        yield judge(line, f"-{MAX_BELOW_A_BASELINE}", gaps[-1] >= -MAX_BELOW_A_BASELINE)
        if target:
            yield judge(f"  {label}: accuracy {ours:.4f}", str(target), ours >= target)
        if job.max_ece:
            yield judge(f"  {label}: ECE {ece[OURS]:.4f}", str(job.max_ece), ece[OURS] <= job.max_ece)
    leads.append(fmean(gaps))
    if job.must_be_quick:
        ratio = seconds[OURS] / seconds["frozen encoder"]
        yield judge(f"  {ratio:.2f}x the frozen encoder's time", "1x", ratio <= 1)
    failed = [rule for _, rules in runs for rule in rules]
    verdict = f"  The gate refuses it ({'; '.join(failed)})" if failed else "  The gate passes it"
    yield judge(
        verdict, "enough answers to judge by", not any(re.match(r"\w*questions:", rule) for rule in failed)
    )


def measure_fit(rows: int, work: Path) -> float:
    """Prints the seconds that `train` takes after ingest, and its largest process's peak memory."""
    rng = random.Random(rows)
    texts = [rng.choices(VOCABULARY, k=8) for _ in range(rows)]
    labels = [min(words)[0] if rng.random() < 0.9 else "other" for words in texts]
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        file = Path(scratch, "train.csv")
        pandas.DataFrame({"text": list(map(" ".join, texts)), "label": labels}).to_csv(file, index=False)
        recipe, _ = write_recipe(Path(scratch), file, ["label"])
        home = {"BRANCHWISE_HOME": f"{scratch}/home"}
        run_timed([*COMMAND, "ingest", recipe], **home)
        started, peak = time.perf_counter(), 0
        with psutil.Popen(
            [*COMMAND, "train", recipe], env=os.environ | home, stdout=subprocess.DEVNULL
        ) as fit:
            while fit.poll() is None:
                with suppress(psutil.Error):
                    peak = max(
                        peak, *(part.memory_info().rss for part in [fit, *fit.children(recursive=True)])
                    )
                time.sleep(0.25)
        seconds = time.perf_counter() - started
    if fit.returncode:
        sys.exit(fit.returncode)
    print(f"  {rows:>12,} rows {seconds:8.1f} s {peak / 2**20:7.0f} MiB", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds a folder for each data set")
    parser.add_argument("--only", nargs="+", choices=[*JOBS, "scale"], default=[*JOBS, "scale"])
    parser.add_argument(
        "--rows", type=int, default=20_000, help="`scale` fits so many, and ten times as many"
    )
    work = Path(tempfile.gettempdir(), "branchwise-defaults")
    parser.add_argument("--work", type=Path, default=work, help="keeps the baselines' figures and times")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    verdicts: list[bool] = []
    leads: list[float] = []
    for name in filter(JOBS.__contains__, arguments.only):
        verdicts += report(name, JOBS[name], arguments.data.resolve(), arguments.work.resolve(), leads)
    if len(leads) == len(JOBS):
        line = f"\nOn average, {fmean(leads):+.4f} against the better baseline"
        verdicts.append(judge(line, "above 0", fmean(leads) > 0))
    if "scale" in arguments.only:
        print("\nscale")
        small, large = (measure_fit(rows, arguments.work) for rows in (arguments.rows, 10 * arguments.rows))
        line = f"  10x the rows take {large / small:.1f}x the time"
        verdicts.append(judge(line, f"{MAX_GROWTH}x", large / small <= MAX_GROWTH))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
