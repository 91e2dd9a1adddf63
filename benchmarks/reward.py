"""Training for a reward in steps, against calibrated cross-entropy with the best threshold for that reward.

Each side tries four settings, and keeps the one with the highest reward on the validation and calibration
rows. It is then trained with three seeds. Finished rows are kept in --out, as in compare.py.
"""

import argparse
import runpy
from functools import partial
from pathlib import Path

import numpy as np

from branchwise.cluster import session
from branchwise.lifecycle.records import load_records
from compare import Bench, Result, load_predictor, parse_bench
from intervals import interval

RECIPE = Path(__file__).parents[1] / "pipelines" / "recipes" / "smart_home.yaml"
PRICES = runpy.run_path(str(RECIPE.with_name("smart_home_reward.py")))
SEEDS = (0, 1, 2)
# The idle `augment` makes cross-entropy take steps, as the reward does, and not be fitted exactly again.
MORE_STEPS = "tune: head, steps: 100, batch_size: 128, keep: last, augment: {filler_tokens: 1}"
SETTINGS = {
    "control": {
        "exact": ["train.stages=[{tune: head}]"],
        **{
            f"lr{rate:g}": [f"train.stages=[{{tune: head}}, {{{MORE_STEPS}, lr: {rate}}}]"]
            for rate in (2e-4, 5e-4, 2e-3)
        },
    },
    "reward": {
        f"lr{rate:g}-sigma{sigma:g}": [
            f"train.stages.1.{key}" for key in (f"lr={rate}", f"sigma_start={sigma}", f"sigma_end={sigma}")
        ]
        for rate in (5e-4, 2e-3)
        for sigma in (1.5, 3)
    },
}


def predict(trained: Result, splits: tuple[str, ...]) -> Result:
    """Returns columns of the answers to those splits, with each one's calibrated top probability."""
    from branchwise.quality import calibration

    predictor = load_predictor(trained)
    by_split = {
        split: predictor(load_records(Path(trained["dataset"]), split)) for split in {"calibration", *splits}
    }
    fitted = calibration.fit(by_split["calibration"])
    predictions = [p for split in splits for p in by_split[split]]
    return {
        "question": [p.question_id for p in predictions],
        "group": [p.group for p in predictions],
        "top": [float(np.exp(p.log_probabilities(fitted).max())) for p in predictions],
        "right": [p.answer == p.gold for p in predictions],
    }


def load_answers(bench: Bench, trained: Result, *splits: str) -> dict[str, np.ndarray]:
    columns = bench.once(f"{trained['name']}.{'-'.join(splits)}", partial(predict, trained, splits))
    return {name: np.array(column) for name, column in columns.items()}


def pay(answers: dict[str, np.ndarray], thresholds: float | np.ndarray) -> np.ndarray:
    answered = np.where(answers["right"], PRICES["RIGHT"], PRICES["WRONG"])
    return np.where(answers["top"] < thresholds, PRICES["REVIEWED"], answered)


def fit_thresholds(held_out: dict[str, np.ndarray], answers: dict[str, np.ndarray]) -> np.ndarray:
    """Returns, for each of the answers, the threshold that earns most on its question's held-out rows."""
    grid = np.linspace(0, 1, 101)
    rewards = pay(held_out, grid[:, None])
    best = {
        name: grid[rewards[:, held_out["question"] == name].sum(1).argmax()]
        for name in set(held_out["question"])
    }
    return np.array([best[name] for name in answers["question"]])


def run_side(bench: Bench, side: str) -> dict[str, np.ndarray]:
    """Returns each measure's values, by seed and test answer."""

    def train(setting: str, seed: int) -> tuple[Result, dict[str, np.ndarray]]:
        trained = bench.train(
            f"home-{side}-{setting}-{seed}", RECIPE, *SETTINGS[side][setting], f"seed={seed}"
        )
        return trained, load_answers(bench, trained, "validation", "calibration")

    scores = {}
    for setting in SETTINGS[side]:
        _, held_out = train(setting, SEEDS[0])
        scores[setting] = pay(held_out, fit_thresholds(held_out, held_out)).mean()
        print(f"{side}, {setting}: a held-out reward of {scores[setting]:.3f}", flush=True)
    by_seed = []
    for seed in SEEDS:
        trained, held_out = train(max(scores, key=scores.__getitem__), seed)
        test = load_answers(bench, trained, "test")
        by_seed.append(
            {
                "group": test["group"],
                "Reward, with the best thresholds": pay(test, fit_thresholds(held_out, test)),
                "Reward, with the threshold of `costs`": pay(test, PRICES["THRESHOLD"]),
                "Accuracy": test["right"].astype(float),
            }
        )
    return {name: np.stack([values[name] for values in by_seed]) for name in by_seed[0]}


def main() -> None:
    bench, _ = parse_bench(argparse.ArgumentParser(description=__doc__))
    with session.connected():
        control, rewarded = (run_side(bench, side) for side in SETTINGS)
    groups = control.pop("group")
    assert (groups == rewarded["group"]).all()
    print(f"\n{groups.shape[1]} test answers\n| Measure | Control | Reward | Difference | By seed |")
    for name, values in control.items():
        gains = rewarded[name] - values
        difference = "{:+.3f} ({:+.3f} to {:+.3f})".format(*interval(gains.mean(0), groups[0]))
        by_seed = ", ".join(f"{gain:+.3f}" for gain in gains.mean(1))
        print(f"| {name} | {values.mean():.3f} | {rewarded[name].mean():.3f} | {difference} | {by_seed} |")


if __name__ == "__main__":
    main()
