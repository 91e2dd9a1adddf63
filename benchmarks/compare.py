"""`make compare`: objectives and readouts at equal budgets. docs/results.md has the table.

Finished rows are kept in --out, so it can be stopped and started again. It exits with status 1 if a
comparison's best row does not beat the majority answer beyond the interval.
"""

import argparse
import json
import os
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from branchwise.cluster import session
from branchwise.lifecycle.records import load_records

if TYPE_CHECKING:
    from branchwise.quality.predictions import Prediction
    from branchwise_pipelines.recipe.schema import Recipe

RECIPES = Path(__file__).parent / "comparisons"
Result = dict[str, Any]


def load_predictor(trained: Result) -> Callable[..., list["Prediction"]]:
    from branchwise.lifecycle.predictor import LocalPredictor
    from branchwise.loading.resolve import fetch_model

    return partial(LocalPredictor().predict, fetch_model(trained["checkpoint"]))


class Bench:
    def __init__(self, data: Path, out: Path, overrides: list[str]) -> None:
        self.data = data
        self.out = out
        self._overrides = overrides

    def once(self, name: str, make: Callable[[], Result]) -> Result:
        if not (path := self.out / f"{name}.json").exists():
            path.write_text(json.dumps(make()))
        return json.loads(path.read_text())

    def recipe(self, recipe: str | Path, *overrides: str) -> "Recipe":
        from branchwise_pipelines.recipe.load import load_recipe

        path = recipe if isinstance(recipe, Path) else RECIPES / f"{recipe}.yaml"
        return load_recipe(path, [f"data_root={self.data}", *overrides, *self._overrides])

    def train(self, name: str, recipe: str | Path, *overrides: str) -> Result:
        def run() -> Result:
            from branchwise_pipelines.run import train_recipe

            started = time.monotonic()
            result = train_recipe(self.recipe(recipe, *overrides)).dump()
            return result | {"minutes": (time.monotonic() - started) / 60}

        return {"name": name} | self.once(f"{name}.trained", run)

    def calibration_loss(self, trained: Result) -> float:
        """The loss on the calibration split after fitting a temperature, by which a rate is chosen."""

        def run() -> Result:
            from branchwise.quality import calibration

            predictions = load_predictor(trained)(load_records(Path(trained["dataset"]), "calibration"))
            fitted = calibration.fit(predictions)
            return {"loss": fmean(-p.target.numpy() @ p.log_probabilities(fitted) for p in predictions)}

        return self.once(f"{trained['name']}.calibrated", run)["loss"]

    def test(self, trained: Result, count: int, on: Result | None = None) -> Result:
        """On the same `count` test records for every row, after fitting a temperature."""

        def run() -> Result:
            from branchwise.quality import calibration

            dataset = Path((on or trained)["dataset"])
            predict = load_predictor(trained)
            fitted = calibration.fit(predict(load_records(dataset, "calibration")))
            records = load_records(dataset, "test")
            records = random.Random(0).sample(list(records), min(count, len(records)))
            answers = [
                {
                    "group": p.group,
                    "turn": p.turn,
                    "gold": [p.question.outcomes[p.gold], p.gold],
                    "right": p.answer == p.gold,
                    "nll": -float(p.target.numpy() @ p.log_probabilities(fitted)),
                }
                for p in predict(records)
            ]
            return {"temperature": fitted.temperature, "answers": answers}

        return trained | self.once(f"{trained['name']}.tested", run)


def _train(bench: Bench, recipe: str, objective: str, rate: float) -> Result:
    name = f"{recipe}-{objective}-{rate:g}"
    return bench.train(name, recipe, f"train.objective={objective}", f"train.lr={rate}")


def _objectives(
    bench: Bench, recipe: str, rates: dict[str, list[float]], tested: int, timed: int
) -> list[Result]:
    """Tests each objective at its best rate, and prints what a step of `rlcd` costs."""
    from step_times import time_steps
    from timing import verdict

    rows = []
    for objective, own_rates in rates.items():
        trained = [_train(bench, recipe, objective, rate) for rate in own_rates]
        rows.append(bench.test(min(trained, key=bench.calibration_loss), tested))
    recipes = [bench.recipe(recipe, f"train.objective={name}") for name in ("cross_entropy", "rlcd")]
    measure = partial(time_steps, recipes, Path(rows[0]["checkpoint"]), rows[0]["dataset"], timed)
    for title, ratios in bench.once(f"{recipe}.timed", measure).items():
        verdict(f"{title}, rlcd's time over cross-entropy's", ratios, max_value=1.15)
    return rows


def objectives(bench: Bench) -> list[Result]:
    rates = {name: [1e-3, 2e-3] for name in ("cross_entropy", "rlcd")}
    return _objectives(bench, "intents", rates, tested=1000, timed=3)


def head(bench: Bench) -> list[Result]:
    rates = {name: [5e-3, 1e-2] for name in ("cross_entropy", "rlcd", "paired")}
    return _objectives(bench, "head", rates, tested=3080, timed=24)


def targets(bench: Bench) -> list[Result]:
    start = f"start_from={bench.train('snli', 'snli')['checkpoint']}"
    soft = bench.train("chaos-soft", "chaos", start)
    hard = bench.train("chaos-hard", "chaos", start, "sources.0.questions.relation.votes=null")
    return [bench.test(row, 452, on=soft) for row in (hard, soft)]


def _readouts(bench: Bench, recipe: str, tested: int, *overrides: str) -> list[Result]:
    readouts = {
        "pointer": [],
        "leaf": ["readouts.choice=leaf", "readouts.set_attention=false"],
        "set": ["readouts.choice=leaf"],
    }
    return [
        bench.test(bench.train(f"{recipe}-{name}", recipe, *overrides, *own), tested)
        for name, own in readouts.items()
    ]


def numbers(bench: Bench) -> list[Result]:
    from comparison_data import write_numbers

    write_numbers(bench.out)
    return _readouts(bench, "numbers", 400, f"data_root={bench.out}")


def news(bench: Bench) -> list[Result]:
    """The readouts on an ordinary task, and RLCD on a small menu."""
    sampled = (bench.train(f"news-{name}", "news", f"train.objective={name}") for name in ("rlcd", "paired"))
    return [*_readouts(bench, "news", 250), *(bench.test(row, 250) for row in sampled)]


def feedback(bench: Bench) -> list[Result]:
    from comparison_data import write_log

    start = bench.test(_train(bench, "intents", "cross_entropy", 1e-3), 1000)
    if not (bench.out / "logged.jsonl").exists():
        write_log(Path(start["checkpoint"]), Path(start["dataset"]), start["temperature"], bench.out)
    shared = [f"data_root={bench.out}", f"start_from={start['checkpoint']}"]
    rows = {
        "confirmed": ["sources.0.files=confirmed.jsonl"],
        "outcomes": [],
        "reinforce": ["train.objective=feedback"],
        "reinforce-and-cross_entropy": ["train.objective=feedback", "train.cross_entropy_weight=1"],
    }
    trained = (bench.train(f"feedback-{name}", "feedback", *shared, *own) for name, own in rows.items())
    return [start, *(bench.test(row, 1000, on=start) for row in trained)]


def td(bench: Bench) -> list[Result]:
    rows = (bench.train(f"deals-{value}", "deals", f"train.td_lambda={value}") for value in (1, 0.5, 0))
    return [bench.test(row, 400) for row in rows]


COMPARISONS = {
    function.__name__: function for function in (objectives, head, targets, numbers, news, feedback, td)
}


def parse_bench(parser: argparse.ArgumentParser) -> tuple[Bench, argparse.Namespace]:
    parser.add_argument("--data", type=Path, required=True, help="The folder of public data sets.")
    parser.add_argument("--out", type=Path, required=True, help="Holds the results, and is BRANCHWISE_HOME.")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="Overrides for every row.")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ["BRANCHWISE_HOME"] = str(arguments.out.resolve())
    return Bench(arguments.data.resolve(), arguments.out.resolve(), arguments.set), arguments


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    bench, arguments = parse_bench(parser)

    from intervals import print_comparison

    with session.connected():
        counted = [print_comparison(name, COMPARISONS[name](bench)) for name in arguments.only]
    return 0 if all(counted) else 1


if __name__ == "__main__":
    sys.exit(main())
