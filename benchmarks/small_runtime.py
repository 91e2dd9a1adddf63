"""`make bench-runtime`: an ONNX export of Banking77's model, in a new environment with only the runtime.

It exits with status 1 if a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import fmean, median
from typing import Any

from branchwise import Decider
from branchwise.contract.answers import find_top, get_probabilities
from defaults import COMMAND, judge, run_timed
from optimised import HERE, SETTLE_SECONDS, SINGLES, WORK, Contest, fit_peers, optimise_default, read_rows
from timing import Process, verdict

PEER = "ONNX Runtime"
OFF_TOPIC_ROWS = 300
# The words do not know this state, so its answer needs the encoder.
FIRST_ANSWER = """
import sys
from branchwise import Decider
Decider.load(sys.argv[1], precision=sys.argv[2]).decide("Could that zebra be a duplicated thing?")
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")), flush=True)
"""
# Each turn has a new Decider, which remembers its questions and no test row.
WORKER = """
import json, sys, time
from branchwise import Decider
print("0", flush=True)
for line in sys.stdin:
    work, precision, warm_up, texts = json.loads(line)
    decider = Decider.load(sys.argv[1], precision=precision)
    decider.decide_many(warm_up)
    times, responses = [], []
    for batch in [texts] if work == "rows" else [[text] for text in texts]:
        started = time.perf_counter()
        responses += decider.decide_many(batch) if work == "rows" else [decider.decide(batch[0])]
        times.append(time.perf_counter() - started)
    print(json.dumps([times, responses]), flush=True)
"""


def _measure_megabytes(folder: Path) -> float:
    return int(subprocess.check_output(["du", "-s", "--block-size=1", folder]).split()[0]) / 1e6


def install(environment: Path) -> Iterator[bool]:
    venv.create(environment, with_pip=True)
    empty = _measure_megabytes(environment)
    run_timed([environment / "bin/pip", "install", "--quiet", HERE.parent / "runtime"])
    size = _measure_megabytes(environment) - empty
    yield judge(
        f"The runtime takes {size:.0f} MB, beside an empty environment's {empty:.0f}", "250", size <= 250
    )


def first_answer(python: Path, export: Path, precision: str) -> Iterator[bool]:
    """From the start of the process, with the files in the system's cache."""
    times, sizes = [], []
    for _ in range(5):
        started = time.perf_counter()
        command = [python, "-c", FIRST_ANSWER, export, precision]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout
            sizes.append(int(process.stdout.readline()) * 1024 / 1e6)
            times.append(time.perf_counter() - started)
    yield judge(f"The first answer in {precision}: {median(times):.2f} s", "1", median(times) <= 1)
    yield judge(f"  and {max(sizes):.0f} MB of memory", "200", max(sizes) <= 200)


def _list_outcomes(response: dict[str, Any]) -> list[str]:
    """Returns the action, and the types of the warnings, whose messages hold rounded numbers."""
    (answer,) = response["answers"].values()
    warnings = [*response.get("x_warnings", ()), *answer.get("x_warnings", ())]
    return [answer["x_action"], *(warning["type"] for warning in warnings)]


def compare(runtime: Process, model: str, texts: list[str], precision: str) -> Iterator[bool]:
    _, ours = runtime.ask(["rows", precision, [], texts])
    full = Decider.load(model, precision=precision).decide_many(texts)
    gap, differing, same_top = 0.0, 0, []
    for own, other in zip(ours, full, strict=True):
        (one,), (two,) = own["answers"].values(), other["answers"].values()
        chances = zip(get_probabilities(one).values(), get_probabilities(two).values(), strict=True)
        gap = max(gap, *(abs(p - q) for p, q in chances))
        same_top.append(find_top(one)[0] == find_top(two)[0])
        differing += _list_outcomes(own) != _list_outcomes(other)
    flagged = sum("x_warnings" in response for response in full)
    reviewed = sum(json.dumps(response).count('"x_action": "review"') for response in full)
    print(f"In {precision}, on {len(texts):,} states, {flagged} flagged and {reviewed} for review:")
    if precision == "fp32":
        yield judge(f"  the largest gap in a probability is {gap:.1e}", "1e-4", gap <= 1e-4)
        yield judge(f"  {differing} differ in an action or a warning", "0", not differing)
    else:
        print(f"  {fmean(same_top):.2%} have the same top answer, and {differing} another action or warning")


def race(runtime: Process, contest: Contest, folder: Path, work: str) -> Iterator[bool]:
    """The peer stops at an array of probabilities. We also guard, and write each response."""
    setting = contest.peers.ask(["use_runtimes", str(folder), work])[PEER]
    test = contest.test if work == "rows" else contest.test[:SINGLES]
    texts, warm_up = test.iloc[:, 0].tolist(), contest.warm_up.iloc[:, 0].tolist()
    turns = []
    for _ in range(contest.repeats):
        time.sleep(SETTLE_SECONDS)
        ours, responses = runtime.ask([work, "auto", warm_up, texts])
        theirs = contest.peers.ask([work, texts])[PEER]
        turns.append((ours, theirs[:1] if work == "rows" else theirs))
    answers = [response["answers"]["category"]["choice"] for response in responses]
    accuracy = fmean(answers == test["category"])
    rate = len(texts) / median(sum(ours) for ours, _ in turns)
    print(f"As {work}: {rate:,.0f} a second, with an accuracy of {accuracy:.4f}. {PEER} is in {setting}")
    for title, pick in [("Over it", sum)] if work == "rows" else [("Median", median), ("Mean", fmean)]:
        yield verdict(title, [pick(theirs) / pick(ours) for ours, theirs in turns], 2)


def run(arguments: argparse.Namespace, scratch: Path) -> Iterator[bool]:
    data, work = arguments.data.resolve(), arguments.work.resolve()
    home = f"{work}/banking77/home"
    optimised = optimise_default("banking77", data, work)
    dataset = json.loads((work / "banking77/run.json").read_text())["dataset"]
    model, export, python = str(scratch / "promised"), scratch / "export", scratch / "env/bin/python"
    run_timed(["cp", "-r", optimised, model])
    run_timed([*COMMAND, "thresholds", model, dataset, "--error-rate", 0.02], BRANCHWISE_HOME=home)
    run_timed([*COMMAND, "models", "export", model, export, "--onnx"], BRANCHWISE_HOME=home)
    print(f"The export takes {_measure_megabytes(export):.0f} MB")
    yield from install(scratch / "env")
    for precision in ("auto", "fp32"):
        yield from first_answer(python, export, precision)

    folder = fit_peers("banking77", data, work, arguments.runtimes)
    with (
        closing(Process(python, "-c", WORKER, export)) as runtime,
        closing(Process(arguments.runtimes, HERE / "runtime_peers.py")) as peers,
    ):
        contest = Contest.build("banking77", data, model, peers, arguments.repeats)
        others = read_rows("ag_news", data)[1].iloc[:OFF_TOPIC_ROWS, 0].tolist()
        for precision in ("fp32", "auto"):
            yield from compare(runtime, model, contest.test.iloc[:, 0].tolist() + others, precision)
        for kind in ("rows", "singles"):
            yield from race(runtime, contest, folder, kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds a folder for each data set")
    parser.add_argument("--runtimes", type=Path, required=True, help="a Python that has the peers")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--work", type=Path, default=WORK, help="keeps our models and the peers'")
    with tempfile.TemporaryDirectory() as scratch:
        verdicts = list(run(parser.parse_args(), Path(scratch)))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
