"""`make bench-encoder`: encoders against sentence-transformers with a regression, and against SetFit.

It exits with status 1 if a target is missed.
"""

import argparse
import csv
import json
import random
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

from branchwise import Decider
from branchwise.model.compute import has_bf16
from branchwise_pipelines.recipe.schema import MULTILINGUAL_ENCODER
from branchwise_pipelines.recipe.teaching import SMALL_ENCODER
from defaults import judge, run_timed
from encoder_speed import question_scaling, rows_a_second

HERE = Path(__file__).parent
RECIPES = HERE.parent / "pipelines" / "recipes"
FAST = RECIPES / "banking77-fast.yaml"
FEW_LABELS = {0: 0.62, 2: 0.71, 10: 0.86}
SEEDS = (0, 1, 2)
QUICKEST_PRECISION = f"train.precision={'bf16' if has_bf16() else 'fp32'}"
# Model-written, and model-labelled with Banking77's intents.
ABROAD = {
    "Моя новая карта до сих пор не пришла.": "card_arrival",
    "Как мне поменять ПИН-код?": "change_pin",
    "Я хочу закрыть свой счёт.": "terminate_account",
    "同一笔交易被扣了两次款。": "transaction_charged_twice",
    "我的银行卡被偷了。": "lost_or_stolen_card",
    "开户有年龄限制吗": "age_limit",
    "أريد إغلاق حسابي.": "terminate_account",
    "الصراف الآلي ابتلع بطاقتي.": "card_swallowed",
    "ما هو سعر الصرف لديكم؟": "exchange_rate",
}

Verdicts = Iterator[bool]


@dataclass(frozen=True)
class Bench:
    """Where the data and the peers are, and a folder for this run's files."""

    data: Path
    peers: Path
    scratch: Path
    labels: Sequence[int]
    """How many of each intent `few` tries."""

    @property
    def banking(self) -> Path:
        return self.data / "banking77"

    def ours(self, *arguments: object) -> tuple[dict[str, Any], float]:
        """Returns a command's result and its minutes. Each has a new home, so that nothing is reused."""
        home = tempfile.mkdtemp(dir=self.scratch)
        command = [sys.executable, "-m", "branchwise_cli", *arguments, "--json"]
        return _timed(command, BRANCHWISE_HOME=home)

    def peer(self, name: str, folder: Path, seed: int = 0) -> tuple[dict[str, Any], float]:
        command = [self.peers, HERE / "encoder_peers.py", name, SMALL_ENCODER, folder, "--seed", seed]
        return _timed(command, HF_HUB_DISABLE_TELEMETRY="1")


def _timed(command: Sequence[object], **variables: str) -> tuple[dict[str, Any], float]:
    printed, seconds = run_timed(command, **variables)
    # SetFit prints its training log before the result.
    return json.loads(printed[printed.rfind("\n{") + 1 :]), seconds / 60


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _figures(result: dict[str, Any], minutes: float) -> str:
    low, high = result["intervals"]["accuracy"]
    accuracy = f"{result['accuracy']:.4f} ({low:.3f} to {high:.3f})"
    return f"accuracy {accuracy}, ECE {result['ece']:.4f}, {minutes:.1f} min"


def fast(bench: Bench) -> Verdicts:
    """The quick recipe from CSV to version, and then that version's speed."""
    result, minutes = bench.ours("run", FAST, f"data_root={bench.data}", QUICKEST_PRECISION)
    is_met = result["accuracy"] >= 0.93 and result["ece"] <= 0.02 and minutes <= 5
    yield judge(f"{FAST.name}: {_figures(result, minutes)}", "0.93, 0.02 and 5 min", is_met)

    texts = [row["text"] for row in _rows(bench.banking / "test.csv")]
    peer = [bench.peers, HERE / "encoder_peers.py", "speed", SMALL_ENCODER, bench.banking]
    rates = rows_a_second(result["checkpoint"], texts, list(map(str, peer)))
    ratio = median(own / other for own, other in rates)
    own, other = map(median, zip(*rates, strict=True))
    yield judge(f"Rows a second: {own:.0f} against {other:.0f}, {ratio:.2f}x", "1.2x", ratio >= 1.2)
    for what, ratio in question_scaling(result["checkpoint"], texts).items():
        yield judge(f"50 questions over one, {what}: {ratio:.2f}x", "at most 1.5x", ratio <= 1.5)


def best(bench: Bench) -> Verdicts:
    recipe = RECIPES / "banking77-best.yaml"
    result, minutes = bench.ours("run", recipe, f"data_root={bench.data}", QUICKEST_PRECISION)
    is_met = result["accuracy"] >= 0.948 and minutes <= 100
    yield judge(f"{recipe.name}: {_figures(result, minutes)}", "0.948 and 100 min", is_met)


def _few_labels(bench: Bench, count: int, seed: int) -> Path:
    """Writes a folder with that many training rows of each intent, and the whole test file."""
    by_intent = defaultdict(list)
    for row in _rows(bench.banking / "train.csv"):
        by_intent[row["category"]].append(row)
    rng = random.Random(seed)
    folder = bench.scratch / f"{count}-{seed}" / "banking77"
    folder.mkdir(parents=True)
    shutil.copy(bench.banking / "test.csv", folder)
    with (folder / "train.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["text", "category"])
        writer.writeheader()
        writer.writerows(row for rows in by_intent.values() for row in rng.sample(rows, count))
    return folder


def _untrained_accuracy(bench: Bench) -> float:
    rows = _rows(bench.banking / "test.csv")
    question = {"type": "choice", "criteria": dict.fromkeys(row["category"] for row in rows)}
    requests = [{"state": row["text"], "questions": {"q": question}} for row in rows]
    responses = Decider.load(f"base:{SMALL_ENCODER}").decide_many(requests)
    pairs = zip(responses, rows, strict=True)
    return fmean(response["answers"]["q"]["choice"] == row["category"] for response, row in pairs)


def few(bench: Bench) -> Verdicts:
    """What `init` would write: a head alone, with every label used for training."""
    overrides = ["splits={validation: 0, calibration: 0}", "train={tune: head}", "baseline=null"]
    for count in bench.labels:
        target = FEW_LABELS[count]
        accuracies = defaultdict(list)
        for seed in SEEDS:
            folder = _few_labels(bench, count, seed)
            if count:
                result, _ = bench.ours("run", FAST, f"data_root={folder.parent}", *overrides)
                accuracies["Branchwise"].append(result["accuracy"])
            elif not seed:  # with no labels, only SetFit draws anything at random
                accuracies["Branchwise"].append(_untrained_accuracy(bench))
            for peer in ("regression", "setfit") if count or not seed else ("setfit",):
                accuracies[peer].append(bench.peer(peer, folder, seed)[0]["accuracy"])
        means = {who: fmean(each) for who, each in accuracies.items()}
        shown = ", ".join(f"{who} {mean:.4f}" for who, mean in means.items())
        is_met = means["Branchwise"] >= max(target, *means.values())
        yield judge(f"{count} labels an intent: {shown}", f"{target}, and no peer higher", is_met)


def snli(bench: Bench) -> Verdicts:
    recipe = RECIPES / "snli-joint.yaml"
    usual_apart = ["layout=apart", f"backbone={SMALL_ENCODER}", "train.lr=1e-4"]
    for layout, overrides in (("joint", []), ("apart", usual_apart)):
        result, minutes = bench.ours("run", recipe, f"data_root={bench.data}", *overrides, QUICKEST_PRECISION)
        by_type = ", ".join(f"{kind} {part['accuracy']:.4f}" for kind, part in result["types"].items())
        line = f"SNLI, {layout}: {_figures(result, minutes)}; {by_type}"
        if layout == "joint":
            yield judge(line, "0.779", result["accuracy"] >= 0.779)
        else:
            print(line, flush=True)


def languages(bench: Bench) -> Verdicts:
    overrides = [f"backbone={MULTILINGUAL_ENCODER}", "guard=[length]", "train={tune: head}", "baseline=null"]
    result, minutes = bench.ours("run", FAST, f"data_root={bench.data}", *overrides)
    print(f"The multilingual encoder, in English: {_figures(result, minutes)}")
    responses = Decider.load(result["checkpoint"]).decide_many(
        {"state": text, "x_ask": "all"} for text in ABROAD
    )
    right = 0
    for (text, intent), response in zip(ABROAD.items(), responses, strict=True):
        answer = response["answers"]["intent"]["choice"]
        right += answer == intent
        print(f"  {answer:<40}{'' if answer == intent else f'(not {intent}) '}{text}")
    warned = sum("x_warnings" in response for response in responses)
    line = f"In three other scripts: {right} of {len(ABROAD)} right, {warned} warned of"
    yield judge(line, "most right, and no warning", 2 * right > len(ABROAD) and not warned)


PARTS = {part.__name__: part for part in (fast, few, languages, snli, best)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds banking77/ and snli/")
    parser.add_argument("--peers", type=Path, required=True, help="the Python that has the peers")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--labels", nargs="+", type=int, choices=FEW_LABELS, default=list(FEW_LABELS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.data.resolve(), arguments.peers.absolute(), Path(scratch), arguments.labels)
        verdicts = [is_met for name in arguments.only for is_met in PARTS[name](bench)]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
