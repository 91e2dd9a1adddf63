"""`make bench-peers`: `init`'s unedited recipe after `models optimize`, against the fastest peers.

It exits with status 1 if a target is missed. `causal`, a part of `make bench`, times a model against itself.
"""

import argparse
import csv
import gc
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import pandas

from baselines import measure_calibration
from branchwise import Decider
from branchwise.loading.resolve import fetch_model
from branchwise.model.compute import has_bf16
from branchwise.model.spec import DEFAULT_ENGINE
from defaults import COMMAND, JOBS, judge, run_timed, write_recipe
from timing import Process, seconds, verdict

HERE = Path(__file__).parent
RECIPES = HERE.parent / "pipelines" / "recipes"
WORK = Path(tempfile.gettempdir(), "branchwise-peers")
OTHER_DATA = ("smart_home", "ag_news", "complaints")
PARTS = ("banking77", "single", *OTHER_DATA, "words", "guard")
OURS = "Branchwise"
MIN_ACCURACY = 0.935
MAX_ECE = 0.02
SINGLES = 1000
WARM_UP_ROWS = 200
# For one side's idle threads to stop spinning before the other is timed.
SETTLE_SECONDS = 0.3
# So much that `optimize` gives the words every familiar state.
WORDS_OPTIONS = ("--max-loss", 5)
MAX_CATCH_LOST = 0.03
OFF_TOPIC = ("banking77", "smart_home", "ag_news", "sms_spam", "sst5", "goemotions")
OFF_TOPIC_ROWS = 500
HALF_A_POINT = 0.005
MAX_CAUSAL_ECE = 0.025
CAUSAL_ROWS = 512
# Every default depth would take over half an hour on 2 cores.
CAUSAL_OPTIONS = ("--layers", 20, "--steps", 100)

Answers = dict[str, tuple[Sequence[str], Sequence[float]]]
"""By question, each row's answer and its probability."""


def branchwise(*arguments: object) -> dict[str, Any]:
    command = [*COMMAND, *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def trained(recipe: str, data: Path) -> dict[str, Any]:
    precision = f"train.precision={'bf16' if has_bf16() else 'fp32'}"
    return branchwise("run", RECIPES / recipe, f"data_root={data.resolve()}", "name=bench", precision)


def optimised(recipe: str, data: Path, result: Path | None, *options: object) -> dict[str, Any]:
    """Returns what `models optimize --json` printed: from `result`, or after training by the recipe."""
    if result:
        return json.loads(result.read_text())
    run = trained(recipe, data)
    return branchwise("models", "optimize", run["model"], run["dataset"], *options)


def banking_texts(data: Path) -> list[str]:
    with (data / "banking77" / "test.csv").open(newline="", encoding="utf-8") as file:
        return [row["text"] for row in csv.DictReader(file)]


def read_rows(name: str, data: Path) -> tuple[pandas.DataFrame, pandas.DataFrame]:
    """Returns a data set's training and test rows, shuffled, with the text first."""
    job = JOBS[name]
    train, test = (
        pandas.read_csv(data / file, dtype=str, na_filter=False)[[*job.state, *job.targets]]
        for file in (job.train, job.test)
    )
    return train.sample(frac=1, random_state=0), test.sample(frac=1, random_state=0)


def fit_peers(name: str, data: Path, work: Path, python: Path, made: str = "heads.json") -> Path:
    """Returns the folder of the peers' models for a data set. They see only its training rows."""
    folder = work / name
    if not (folder / made).exists():
        folder.mkdir(parents=True, exist_ok=True)
        train, _ = read_rows(name, data)
        rows = {"texts": train.iloc[:, 0].tolist(), "labels": train.iloc[:, 1:].to_dict("list")}
        (folder / "train.json").write_text(json.dumps(rows))
        run_timed([python, HERE / "runtime_fits.py", folder, made])
    return folder


def _run_once(folder: Path, step: str, *arguments: object) -> dict[str, Any]:
    file = folder / f"{step}.json"
    if not file.exists():
        file.write_text(run_timed([*COMMAND, *arguments, "--json"], BRANCHWISE_HOME=f"{folder}/home")[0])
    return json.loads(file.read_text())


def train_default(name: str, data: Path, work: Path) -> dict[str, Any]:
    """Returns what `run` printed for the recipe that `init` makes of a data set."""
    job, folder = JOBS[name], work / name
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "recipe.yaml").exists():
        write_recipe(folder, data / job.train, list(job.targets), "--test", data / job.test)
    return _run_once(folder, "run", "run", folder / "recipe.yaml")


def optimise_default(name: str, data: Path, work: Path, *options: object) -> str:
    """Returns the folder of the model that `init`, `run` and `models optimize` make of a data set."""
    run = train_default(name, data, work)
    step = "".join(map(str, ["optimize", *options]))
    return _run_once(work / name, step, "models", "optimize", run["checkpoint"], run["dataset"], *options)[
        "model"
    ]


@dataclass(frozen=True)
class Contest:
    """Our model and the peers, on the test rows of one data set."""

    model: str
    peers: Process
    test: pandas.DataFrame
    warm_up: pandas.DataFrame
    repeats: int

    @classmethod
    def build(cls, name: str, data: Path, model: str, peers: Process, repeats: int) -> "Contest":
        """Keeps only texts that come once, and are not in the warm-up, so that no cache can know one."""
        train, test = read_rows(name, data)
        warm_up = train.iloc[:WARM_UP_ROWS, :1]
        texts = pandas.concat([warm_up, test]).iloc[:, 0]
        is_repeated = texts.str.lower().str.split().str.join(" ").duplicated().to_numpy()
        return cls(model, peers, test[~is_repeated[len(warm_up) :]], warm_up, repeats)

    def _load(self) -> Decider:
        """Each turn has a new one, which remembers its questions and no test row."""
        decider = Decider.load(self.model)
        decider.decide_many(self.warm_up)
        decider.decide(_ask_all("Warming up."))
        gc.collect()
        time.sleep(SETTLE_SECONDS)
        return decider

    def _ask_peers(self, work: str, texts: list[str]) -> dict[str, Any]:
        time.sleep(SETTLE_SECONDS)
        return self.peers.ask([work, texts])

    def _measure(self, answers: Answers) -> dict[str, tuple[float, float]]:
        """Returns each question's accuracy and calibration error."""
        figures = {}
        for question, (chosen, top) in answers.items():
            right = np.array(chosen) == self.test[question].to_numpy()
            figures[question] = right.mean(), measure_calibration(np.array(top), right)
        return figures

    def _read(self, scored: pandas.DataFrame) -> Answers:
        answers = {}
        for question in self.test.columns[1:]:
            chances = scored.filter(like=f"{question}.p.")
            answers[question] = chances.idxmax(axis=1).str.removeprefix(f"{question}.p."), chances.max(axis=1)
        return answers

    def time_rows(self, settings: dict[str, str]) -> tuple[dict[str, list[float]], dict[str, Any]]:
        """Prints and returns each contender's seconds in each turn, and its figures for each question."""
        frame = self.test.iloc[:, :1]
        scored = []
        turns = []
        for _ in range(self.repeats):
            decider = self._load()
            taken = seconds(lambda decider=decider: scored.append(decider.decide_many(frame)))
            theirs = self._ask_peers("rows", frame.iloc[:, 0].tolist())
            turns.append({OURS: (taken, self._read(scored[-1]))} | theirs)
        times = {who: [turn[who][0] for turn in turns] for who in turns[0]}
        figures = {who: self._measure(answers) for who, (_, answers) in turns[-1].items()}
        shares = [
            f"{column.str.endswith(':words').mean():.0%}"
            for _, column in scored[-1].filter(regex=r"\.model$").items()
        ]
        settings = settings | {OURS: f"the words answer {' and '.join(shares) or 'none'}"}
        for who in times:
            quality = "".join(f"{accuracy:.4f}, ECE {ece:.4f}  " for accuracy, ece in figures[who].values())
            print(f"  {who:<42}{len(frame) / median(times[who]):9,.0f} a second  {quality}{settings[who]}")
        return times, figures

    def time_singles(self, settings: dict[str, str]) -> list[dict[str, list[float]]]:
        """Prints each contender's times, and returns those of each request in each turn."""
        texts = self.test.iloc[:SINGLES, 0].tolist()
        turns = []
        for _ in range(self.repeats):
            decider = self._load()
            ours = [seconds(partial(decider.decide, _ask_all(text))) for text in texts]
            turns.append({OURS: ours} | self._ask_peers("singles", texts))
        for who in turns[0]:
            middle, mean = (1e6 * median(pick(turn[who]) for turn in turns) for pick in (median, fmean))
            print(
                f"  {who:<14}median {middle:6,.0f}, mean {mean:6,.0f} microseconds  {settings.get(who, '')}"
            )
        return turns


def _ask_all(text: str) -> dict[str, str]:
    return {"state": text, "x_ask": "all"}


def _compare(title: str, times: dict[str, list[float]], peer: str, min_value: float) -> bool:
    ratios = [theirs / ours for theirs, ours in zip(times[peer], times[OURS], strict=True)]
    return verdict(f"{title} {peer}", ratios, min_value)


def _find_fastest(times: dict[str, list[float]]) -> str:
    return min(times.keys() - {OURS}, key=lambda peer: median(times[peer]))


def against_runtimes(contest: Contest, folder: Path) -> Iterator[bool]:
    """The peers stop at an array of probabilities. We also validate, guard and build a DataFrame."""
    times, figures = contest.time_rows(contest.peers.ask(["use_runtimes", str(folder), "rows"]))
    peer, is_other = _find_fastest(times), folder.name in OTHER_DATA
    yield _compare("Over", times, peer, 2 if is_other else 4)
    for question, (accuracy, ece) in figures[OURS].items():
        bar = figures[peer][question][0] if is_other else MIN_ACCURACY
        yield judge(f"  {question}: accuracy {accuracy:.4f}", f"{bar:.4f}", accuracy >= bar)
        if not is_other:
            yield judge(f"  {question}: ECE {ece:.4f}", str(MAX_ECE), ece <= MAX_ECE)


def one_at_a_time(contest: Contest, folder: Path) -> Iterator[bool]:
    turns = contest.time_singles(contest.peers.ask(["use_runtimes", str(folder), "singles"]))
    for title, pick, min_value in (("At the median", median, 4), ("On average", fmean, 2)):
        times = {who: [pick(turn[who]) for turn in turns] for who in turns[0]}
        yield _compare(f"{title}, over", times, _find_fastest(times), min_value)


def against_fasttext(contest: Contest, folder: Path) -> Iterator[bool]:
    settings = contest.peers.ask(["use_fasttext", str(folder)])
    times, figures = contest.time_rows(settings)
    peer = next(iter(settings))
    yield _compare("Over", times, peer, 0.5)
    for question, (accuracy, _) in figures[OURS].items():
        bar = figures[peer][question][0]
        yield judge(f"  {question}: accuracy {accuracy:.4f}", f"above {bar:.4f}", accuracy > bar)


def _measure_catch(decider: Decider, texts: Sequence[str]) -> float:
    return fmean("x_warnings" in response for response in decider.decide_many(texts))


def guard(models: dict[str, str], data: Path) -> Iterator[bool]:
    """Asks each model about the other data sets' texts, with its words and without them."""
    texts = {}
    for name in OFF_TOPIC:
        job = JOBS[name]
        texts[name] = pandas.read_csv(data / job.test, na_filter=False, **job.layout)[job.state[0]]
    for name, model in models.items():
        print(f"\nguard: {model}", flush=True)
        deciders = Decider(fetch_model(model).with_manifest(words=None), DEFAULT_ENGINE), Decider.load(model)
        for other in filter(name.__ne__, texts):
            sample = texts[other].sample(OFF_TOPIC_ROWS, random_state=0).tolist()
            without, behind = (_measure_catch(decider, sample) for decider in deciders)
            line = f"  {other}: {behind:.1%} flagged, and {without:.1%} without the words"
            yield judge(line, "3 points lost", without - behind <= MAX_CATCH_LOST)


def _time_requests(model: str, texts: Sequence[str]) -> float:
    decider = Decider.load(model)
    decider.decide(_ask_all("Warming up."))
    return seconds(lambda: decider.decide_many(map(_ask_all, texts)))


def causal(result: dict[str, Any], data: Path, repeats: int) -> Iterator[bool]:
    if result["chosen"] is None:
        yield judge("\nThe Banking77 causal model: nothing faster was found", "2.5x", False)
        return
    trial = result["trials"][result["chosen"]]
    print(f"\nThe Banking77 causal model: {trial['layers']} layers in {trial['precision']}")
    bar, after = result["test"]["parent"]["accuracy"] - HALF_A_POINT, result["test"]["chosen"]
    yield judge(f"  Accuracy {after['accuracy']:.4f}", f"{bar:.4f}", after["accuracy"] >= bar)
    yield judge(f"  ECE {after['ece']:.4f}", str(MAX_CAUSAL_ECE), after["ece"] <= MAX_CAUSAL_ECE)
    texts = banking_texts(data)
    sample = texts[:: len(texts) // CAUSAL_ROWS]
    ratios = [
        _time_requests(result["parent"], sample) / _time_requests(result["model"], sample)
        for _ in range(repeats)
    ]
    yield verdict("Over its fp32 self", ratios, min_value=2.5)


def run_part(part: str, arguments: argparse.Namespace, peers: Process) -> Iterator[bool]:
    name = part if part in JOBS else "banking77"
    data, work, is_words = arguments.data.resolve(), arguments.work.resolve(), part == "words"
    if part == "guard":
        given = dict(arguments.model)
        names = ("banking77", *OTHER_DATA, "sms_spam")
        return guard({name: given.get(name) or optimise_default(name, data, work) for name in names}, data)
    folder = fit_peers(name, data, work, arguments.runtimes, "fasttext.json" if is_words else "heads.json")
    model = dict(arguments.model).get(part if is_words else name)
    model = model or optimise_default(name, data, work, *(WORDS_OPTIONS if is_words else ()))
    contest = Contest.build(name, data, model, peers, arguments.repeats)
    print(f"\n{part}: {model}, with {len(contest.test):,} distinct test rows", flush=True)
    return {"single": one_at_a_time, "words": against_fasttext}.get(part, against_runtimes)(contest, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds a folder for each data set")
    parser.add_argument("--runtimes", type=Path, required=True, help="a Python that has the peers")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--work", type=Path, default=WORK, help="keeps our models and the peers'")
    parser.add_argument(
        "--model",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "MODEL"),
        help="a model that is already optimised, for a data set or for `words`",
    )
    arguments = parser.parse_args()
    with closing(Process(arguments.runtimes, HERE / "runtime_peers.py")) as peers:
        verdicts = [is_met for part in arguments.only for is_met in run_part(part, arguments, peers)]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
