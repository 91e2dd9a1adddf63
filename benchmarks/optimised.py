"""Banking77's models after `models optimize`: the encoder against peers, the causal one against itself."""

import csv
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

from branchwise import Decider
from branchwise.loading.resolve import fetch_model
from branchwise.model.compute import has_bf16
from timing import Process, seconds, verdict

HERE = Path(__file__).parent
RECIPES = HERE.parent / "pipelines" / "recipes"
HALF_A_POINT = 0.005
MAX_ECE = 0.025
SINGLES = 300
CAUSAL_ROWS = 512
# The encoder's bar is the frozen baseline, which is a little below its parent.
ENCODER_OPTIONS = ("--max-loss", 0.75)
# Every default depth would take over half an hour on 2 cores.
CAUSAL_OPTIONS = ("--layers", 20, "--steps", 100)


def branchwise(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "branchwise_cli", *map(str, arguments), "--json"]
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


def _loaded(model: str) -> Decider:
    """With the question cached, and no state."""
    decider = Decider.load(model)
    decider.decide({"state": "Warming up.", "x_ask": "all"})
    return decider


def _rows(model: str, texts: Sequence[str]) -> float:
    decider = _loaded(model)
    return seconds(lambda: decider.decide_many({"state": text, "x_ask": "all"} for text in texts))


def _single(model: str, texts: Sequence[str]) -> float:
    decider = _loaded(model)
    requests = ({"state": text, "x_ask": "all"} for text in texts[:: len(texts) // SINGLES])
    return median(seconds(lambda request=request: decider.decide(request)) for request in requests)


def _holds(claim: str, is_true: bool) -> bool:
    print(f"  {claim}: {'met' if is_true else 'MISSED'}", flush=True)
    return is_true


def _describe(title: str, result: dict[str, Any]) -> bool:
    if result["chosen"] is None:
        print(f"\n{title}: nothing faster was found. MISSED")
        return False
    trial = result["trials"][result["chosen"]]
    print(
        f"\n{title}: {trial['layers']} layers in {trial['precision']}, at --max-loss {result['max_loss']:g}"
    )
    return True


def encoder(result: dict[str, Any], data: Path, runtimes: Path, repeats: int) -> Iterator[bool]:
    """The peers stop at an array of probabilities. We also validate, guard and build responses."""
    if not _describe("The Banking77 encoder", result):
        yield False
        return
    model, texts = result["model"], banking_texts(data)
    backbone = fetch_model(model).manifest.spec.backbone.name
    with closing(Process(runtimes, HERE / "runtime_peers.py", backbone, data / "banking77")) as peers:
        ours, baseline = result["test"]["chosen"]["accuracy"], peers.greeting["baseline"]
        for peer, accuracy in peers.greeting["accuracies"].items():
            print(f"  {peer}'s accuracy: {accuracy:.4f}")
        claim = f"Accuracy {ours:.4f}, within half a point of the frozen baseline's {baseline:.4f}"
        yield _holds(claim, ours >= baseline - HALF_A_POINT)
        for work, timed, min_value in (("rows", _rows, 1.2), ("single", _single, 1)):
            turns = [{"Branchwise": timed(model, texts)} | peers.ask(work) for _ in range(repeats)]
            taken = {who: median(turn[who] for turn in turns) for who in turns[0]}
            for who, time in taken.items():
                figure = (
                    f"{len(texts) / time:,.0f} rows a second" if work == "rows" else f"{time * 1e3:.2f} ms"
                )
                print(f"  {who}: {figure}  {peers.greeting['settings'][work].get(who, '')}")
            fastest = min(peers.greeting["accuracies"], key=taken.__getitem__)
            yield verdict(
                f"Over {fastest}", [turn[fastest] / turn["Branchwise"] for turn in turns], min_value
            )


def causal(result: dict[str, Any], data: Path, repeats: int) -> Iterator[bool]:
    if not _describe("The Banking77 causal model", result):
        yield False
        return
    before, after = result["test"]["parent"], result["test"]["chosen"]
    claim = f"Accuracy {after['accuracy']:.4f}, within half a point of {before['accuracy']:.4f}"
    yield _holds(claim, after["accuracy"] >= before["accuracy"] - HALF_A_POINT)
    yield _holds(f"ECE {after['ece']:.4f}, at most {MAX_ECE}", after["ece"] <= MAX_ECE)
    texts = banking_texts(data)
    sample = texts[:: len(texts) // CAUSAL_ROWS]
    ratios = [_rows(result["parent"], sample) / _rows(result["model"], sample) for _ in range(repeats)]
    yield verdict("Over its fp32 self", ratios, min_value=2.5)
