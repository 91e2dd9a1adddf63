"""`make bench-teach`: from no labels to a cheap model, by a teacher, `review`, the guard and escalation.

It exits with status 1 if a target is missed.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from sklearn.metrics import f1_score

import review_rounds
from branchwise import Decider
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.loading.resolve import fetch_model
from branchwise_pipelines.recipe.teaching import SMALL_ENCODER
from branchwise_pipelines.tables.starter.unlabelled import CHAT_TEACHER
from branchwise_serve.client.http import call
from endpoints import endpoint, row
from optimised import RECIPES, branchwise
from review_rounds import read_rows, write_rows

PARTS = ("mistakes", "topics", "near", "pair", "rounds", "news")
SECTIONS = ["world", "sports", "business", "science and technology"]
SECTION = "Which section does this article belong in?"
NEWS_QUESTION = {"type": "choice", "instructions": SECTION, "criteria": dict.fromkeys(SECTIONS)}
LARGER_ENCODER = "sentence-transformers/all-mpnet-base-v2"
# The larger encoder costs about seven times as much, so this share keeps the pair under a third of it.
ESCALATED = 0.15
FALSE_ALARMS = 0.025
SHARES = (0.02, 0.04, 0.06, 0.08, 0.1, 0.12, 0.15)
UNKNOWN = "(unknown)"

Verdicts = Iterator[bool]


def banking_model(data: Path, name: str, *overrides: str) -> dict[str, Any]:
    """Fits a head, with the fast recipe's splits."""
    settings = [f"data_root={data.resolve()}", f"name={name}", "train.stages=[{tune: head}]", *overrides]
    return branchwise("run", RECIPES / "banking77-fast.yaml", *settings)


def answered(model: str, texts: Sequence[str], **options: Any) -> tuple[list[dict[str, Any]], float]:
    """Returns the responses to a model's own questions, and the seconds that they took."""
    decider = Decider.load(model, **options)
    asked = {"x_ask": "all"} if decider.questions else {"questions": {"intent": NEWS_QUESTION}}
    decider.decide({"state": "Warming up.", **asked})
    started = time.perf_counter()
    responses = decider.decide_many([{"state": text, **asked} for text in texts])
    return responses, time.perf_counter() - started


def accuracy(responses: Sequence[dict[str, Any]], labels: Sequence[str]) -> float:
    answers = (response["answers"]["intent"]["choice"] for response in responses)
    return fmean(answer == label for answer, label in zip(answers, labels, strict=True))


def articles(file: Path, count: int) -> tuple[list[str], list[str]]:
    rows = random.Random(0).sample(read_rows(file), count)
    texts = [f"{each['title']} {each['description']}".strip() for each in rows]
    return texts, [SECTIONS[int(each["label"]) - 1] for each in rows]


def news(data: Path, scratch: Path, arguments: argparse.Namespace) -> Verdicts:
    pile, _ = articles(data / "ag_news/train.csv", arguments.taught)
    write_rows(scratch / "news.csv", [{"text": text} for text in pile])
    options = ["--options", ",".join(SECTIONS), "--question", SECTION]
    init = [sys.executable, "-m", "branchwise_cli", "init", scratch / "news.csv", *options]
    (scratch / "news.yaml").write_bytes(subprocess.run(init, stdout=subprocess.PIPE, check=True).stdout)
    student = branchwise("run", scratch / "news.yaml", f"teacher.precision={arguments.precision}")
    branchwise("models", "promote", student["model"])

    texts, labels = articles(data / "ag_news/test.csv", arguments.tested)
    with endpoint("models:/news@champion") as server:
        body = '{"model": "news", "x_ask": "all", "state": %s}'
        served = [call(f"{server.url}/v1/systemone", body % json.dumps(text)) for text in texts]
    theirs, teachers_seconds = answered(CHAT_TEACHER, texts, precision=arguments.precision)
    _, seconds = answered(student["model"], texts)
    untrained, _ = answered(f"base:{SMALL_ENCODER}", texts)
    own, teacher, start = (accuracy(responses, labels) for responses in (served, theirs, untrained))
    figure = (
        f"{own:.3f} on {len(texts)} rows, against {teacher:.3f}; its agreement is {student['agreement']:.3f}"
    )
    yield row("The student beside its teacher", figure, "at most 2 points below", own >= teacher - 0.02)
    yield row("Beside the untrained encoder", f"{own:.3f} against {start:.3f}", "no worse", own >= start)
    figure = f"{teachers_seconds / seconds:.0f}x: {len(texts) / seconds:.0f} rows a second"
    yield row(
        f"Its speed over the teacher's in {arguments.precision}",
        figure,
        "50x",
        teachers_seconds >= 50 * seconds,
    )


def mistakes(data: Path, scratch: Path, arguments: argparse.Namespace) -> Verdicts:
    rows = read_rows(data / "banking77/train.csv")
    rng = random.Random(0)
    intents = sorted({each["category"] for each in rows})
    wrong = rng.sample(rows, round(0.03 * len(rows)))
    for each in wrong:
        each["category"] = rng.choice([intent for intent in intents if intent != each["category"]])
    write_rows(scratch / "noisy.csv", rows)
    model = banking_model(data, "noisy", f"sources.0.files.train={scratch / 'noisy.csv'}")["model"]
    listed = round(0.05 * len(rows))
    branchwise("review", model, scratch / "noisy.csv", "--rows", listed, "--out", scratch / "check.csv")
    found = {each["text"].strip() for each in read_rows(scratch / "check.csv")}
    share = fmean(each["text"].strip() in found for each in wrong)
    yield row(
        f"Of {len(wrong)} wrong labels, in the first {listed} rows", f"{share:.1%}", "70%", share >= 0.7
    )


def is_off_topic(response: dict[str, Any]) -> bool:
    return any(warning["type"] == "off_topic" for warning in response.get("x_warnings", ()))


def off_topic(model: str, texts: Sequence[str]) -> float:
    responses, _ = answered(model, texts)
    return fmean(map(is_off_topic, responses))


def topics(data: Path, scratch: Path, arguments: argparse.Namespace) -> Verdicts:
    test = read_rows(data / "banking77/test.csv")
    model = arguments.small or banking_model(data, "small")["model"]
    with (data / "sms_spam/test.tsv").open(newline="", encoding="utf-8") as file:
        messages = [text for _, text in csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]
    for name, texts in (("AG News", articles(data / "ag_news/test.csv", 1000)[0]), ("SMS", messages)):
        share = off_topic(model, texts)
        yield row(f"Off-topic, of {len(texts):,} {name} rows", f"{share:.1%}", "90%", share >= 0.9)
    share = off_topic(model, [each["text"] for each in test])
    yield row("False alarms on Banking77's test rows", f"{share:.1%}", "3%", share <= 0.03)


def read_intents(model: str, rows: Sequence[dict[str, str]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the model's answers, whether it calls each row off-topic, and the guard's likeness."""
    texts = [each["text"] for each in rows]
    responses, _ = answered(model, texts)
    resolved = fetch_model(model)
    assert resolved.guard
    return (
        np.array([response["answers"]["intent"]["choice"] for response in responses]),
        np.array(list(map(is_off_topic, responses))),
        resolved.guard.likeness.measure(LocalPredictor().state_encoder(resolved)(texts)),
    )


def open_set_f1(labels: np.ndarray, answers: np.ndarray, are_flagged: np.ndarray) -> float:
    return float(f1_score(labels, np.where(are_flagged, UNKNOWN, answers), average="macro"))


def hold_out_intents(data: Path, scratch: Path, seed: int) -> tuple[float, float]:
    """Returns the share of unseen intents' test rows that is caught at the false alarms, and the macro-F1."""
    rows, test = (read_rows(data / f"banking77/{split}.csv") for split in ("train", "test"))
    rng = random.Random(seed)
    intents = sorted({each["category"] for each in rows})
    unseen = rng.sample(intents, round(len(intents) / 4))
    known_only = f"sources.0.where.category.none_of={json.dumps(unseen)}"

    def label(some: Sequence[dict[str, str]]) -> np.ndarray:
        return np.array([UNKNOWN if each["category"] in unseen else each["category"] for each in some])

    # A first model chooses the share, on a tenth of the training file that has rows of every intent.
    rng.shuffle(rows)
    validation = rows[: len(rows) // 10]
    write_rows(scratch / "rest.csv", rows[len(validation) :])
    first = banking_model(data, "chooser", known_only, f"sources.0.files.train={scratch / 'rest.csv'}")
    answers, _, likeness = read_intents(first["model"], validation)
    labels = label(validation)
    limits = {share: np.quantile(likeness[labels != UNKNOWN], share) for share in SHARES}
    share = max(SHARES, key=lambda share: open_set_f1(labels, answers, likeness < limits[share]))

    model = banking_model(data, "fewer", known_only, f"off_topic.share={share}")["model"]
    answers, are_flagged, likeness = read_intents(model, test)
    labels = label(test)
    is_unseen = labels == UNKNOWN
    caught = float(np.mean(likeness[is_unseen] < np.quantile(likeness[~is_unseen], FALSE_ALARMS)))
    f1 = open_set_f1(labels, answers, are_flagged)
    print(
        f"Seed {seed}: {caught:.1%} caught at {FALSE_ALARMS:.1%} false alarms. A share of {share} flags "
        f"{are_flagged[is_unseen].mean():.1%} beside {are_flagged[~is_unseen].mean():.1%}: macro-F1 {f1:.3f}."
    )
    return caught, f1


def near(data: Path, scratch: Path, arguments: argparse.Namespace) -> Verdicts:
    caught, f1 = np.mean([hold_out_intents(data, scratch, seed) for seed in range(arguments.seeds)], 0)
    name = f"Unseen intents caught at {FALSE_ALARMS:.1%} false alarms"
    yield row(name, f"{caught:.1%}", "35%", bool(caught >= 0.35))
    yield row("Macro-F1 over the known intents and unknown", f"{f1:.3f}", "0.87", bool(f1 >= 0.87))


def pair(data: Path, scratch: Path, arguments: argparse.Namespace) -> Verdicts:
    test = read_rows(data / "banking77/test.csv")
    texts, labels = [each["text"] for each in test], [each["category"] for each in test]
    small = banking_model(data, "small")
    larger = arguments.larger or banking_model(data, "larger", f"backbone={LARGER_ENCODER}")["model"]
    options = ["--to", larger, "--share", ESCALATED]
    both = branchwise("models", "escalate", small["model"], small["dataset"], *options)["model"]
    (alone, _), (together, seconds), (theirs, their_seconds) = (
        answered(model, texts) for model in (small["model"], both, larger)
    )
    share = fmean("x_escalated" in response["answers"]["intent"] for response in together)
    own, goal = accuracy(together, labels), accuracy(theirs, labels)
    figure = f"{own:.4f} against {goal:.4f}, and {accuracy(alone, labels):.4f} for the small one alone"
    yield row("The pair beside the larger model", figure, "within 0.3 points", own >= goal - 0.003)
    figure = f"{seconds / their_seconds:.2f} of its time, with {share:.1%} escalated"
    yield row("The pair's cost", figure, "a third", seconds <= their_seconds / 3)


def rounds(data: Path, scratch: Path, arguments: argparse.Namespace) -> Verdicts:
    yield review_rounds.compare(data / "banking77", scratch, arguments.plot)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="the folder of banking77/, ag_news/ and sms_spam/"
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--taught", type=int, default=2000, help="the articles that the teacher labels")
    parser.add_argument("--tested", type=int, default=500, help="the articles that both are tested on")
    parser.add_argument("--seeds", type=int, default=3, help="the draws of held-out intents, for `near`")
    parser.add_argument("--precision", default="auto", help="the teacher's")
    parser.add_argument("--small", help="a Banking77 model for `topics`, to skip training")
    parser.add_argument("--larger", help="a Banking77 model for `pair`, to skip training")
    parser.add_argument("--plot", type=Path, default=Path(__file__).parents[1] / "docs/review-rounds.svg")
    arguments = parser.parse_args()
    parts = {part.__name__: part for part in (mistakes, topics, near, pair, rounds, news)}
    with tempfile.TemporaryDirectory() as scratch:
        met = [
            is_met
            for name in arguments.only
            for is_met in parts[name](arguments.data, Path(scratch), arguments)
        ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
