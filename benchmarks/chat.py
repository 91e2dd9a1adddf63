"""`make bench-chat`: models that need no training, against transformers' own decision pipeline.

It exits with status 1 if a target is missed.
"""

import argparse
import gc
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice, product
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import numpy as np
import pandas
import torch
import transformers
from transformers.decision import DecisionConfig

from branchwise import Decider
from branchwise.artifacts.backbones import load_tokenizer
from branchwise.artifacts.published.chat import chat_template
from branchwise.contract.records import Record
from branchwise.contract.requests import Request
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.model.compute import has_bf16
from branchwise.model.family import get_family
from branchwise.model.filler import draw_sentences
from branchwise.model.spec import EngineSettings, Precision, WordReplies
from branchwise.quality import calibration
from branchwise.quality.predictions import Prediction
from branchwise_pipelines.ingest.preview import kept_entries
from branchwise_pipelines.recipe.load import load_recipe
from timing import seconds, verdict

RECIPES = Path(__file__).parent.parent / "pipelines" / "recipes"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TASKS = ("ag_news", "boolq", "cosmosqa", "sst5", "sms_spam")
MENU_TASKS = ("sst5", "politeness", "ag_news", "mnli", "cosmosqa", "smart_home", "banking77")
TEST_QUESTIONS = 200
FEW_LABELS = 30
DRAWS = 5
LABELS = 200
PRECISION: Precision = "bf16" if has_bf16() else "fp32"
DTYPE = torch.bfloat16 if has_bf16() else torch.float32
# Qwen3.5-0.8B, but for its vocabulary, which no pass reads.
HYBRID_SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}

Verdicts = Iterator[bool]
Hits = dict[str, list[bool]]
"""By task, whether each question was answered rightly."""


@dataclass(frozen=True)
class Bench:
    """Where the data is, and the choices of this run."""

    data: Path
    model: str
    train_questions: int
    repeats: int
    precision: Precision

    def records(self, split: str, count: int, tasks: Sequence[str] = TASKS) -> dict[str, list[Record]]:
        """Returns a seeded sample of each task's file for that split, with only its first question."""
        sampled = {}
        for task in tasks:
            recipe = load_recipe(RECIPES / f"{task}.yaml", [f"data_root={self.data}"])
            source = recipe.sources[0]
            recipe.sources = [source]
            # A menu may come from the training file's labels.
            source.files = {name: files for name, files in source.files.items() if name in (split, "train")}
            entries = [entry for entry in kept_entries(recipe) if _is_from(entry, source.files[split])]
            chosen = random.Random(0).sample(entries, count)
            sampled[task] = [Record.model_validate_json(entry["record"]) for entry in chosen]
            for record in sampled[task]:
                record.questions = dict(islice(record.questions.items(), 1))
        return sampled


def _is_from(entry: dict[str, Any], patterns: Sequence[str]) -> bool:
    return any(Path(entry["file"]).match(pattern) for pattern in patterns)


def _judged(line: str, target: str, is_met: bool) -> bool:
    print(f"{line}. Target {target}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def _request(record: Record) -> dict[str, Any]:
    (question,) = record.questions.values()
    content = question.model_dump(include={"type", "instructions", "criteria"})
    return {"state": record.state, "questions": {"q": content}}


def _label(record: Record) -> int:
    (question,) = record.questions.values()
    return int(np.argmax(question.distribution()))


def _is_right(record: Record, answer: dict[str, Any]) -> bool:
    if answer["type"] == "noul":
        return (answer["noul"] > 0.5) == _label(record)
    return int(np.argmax(list(answer["probabilities"].values()))) == _label(record)


def _ours(
    model: str | ResolvedModel, records: dict[str, list[Record]], precision: Precision = PRECISION
) -> Hits:
    gc.collect()
    decider = Decider(
        fetch_model(model) if isinstance(model, str) else model, EngineSettings(precision=precision)
    )
    hits = {}
    for task, rows in records.items():
        answers = (response["answers"]["q"] for response in decider.decide_many(map(_request, rows)))
        hits[task] = list(map(_is_right, rows, answers))
    return hits


def _theirs(model: str, records: dict[str, list[Record]]) -> Hits:
    pipeline = transformers.pipeline("decision", model=model, dtype=DTYPE)
    return {
        task: [_is_right(row, pipeline(_request(row))["q"]) for row in rows] for task, rows in records.items()
    }


def _show(who: str, hits: Hits) -> float:
    accuracies = [fmean(each) for each in hits.values()]
    print(f"{who:<60}" + "".join(f"{value:>11.3f}" for value in [*accuracies, fmean(accuracies)]), flush=True)
    return fmean(accuracies)


def _heading(tasks: Sequence[str] = TASKS) -> None:
    print(" " * 60 + "".join(f"{name:>11}" for name in [*tasks, "mean"]))


def ways(bench: Bench) -> Verdicts:
    """The ways to remove the bias towards a place or a letter, on training rows. It has no target."""
    records = bench.records("train", bench.train_questions)
    model = fetch_model(f"chat:{bench.model}")
    spec = model.manifest.spec
    pretrained, tokenizer = load_tokenizer(spec.backbone)
    engine = model.engine(EngineSettings(precision=PRECISION))
    renderers = {}
    for cue, orders, prior_weight in product(("", "Answer:"), (1, 2, 4), (0.0, 0.5, 1.0)):
        changed = spec.model_copy(update={"template": chat_template(pretrained, orders, prior_weight, cue)})
        renderers[f"cue {cue!r}, {orders} orders, prior {prior_weight}"] = get_family(spec).renderer(
            changed, tokenizer
        )
    hits: dict[str, Hits] = {way: {task: [] for task in TASKS} for way in renderers}
    losses: dict[str, list[float]] = {way: [] for way in renderers}
    for task, rows in records.items():
        for row in rows:
            # In one forest, since the ways have most of their paths in common.
            *_, logits = engine.passes([renderer.render(row) for renderer in renderers.values()])
            for way, (each,) in zip(renderers, logits, strict=True):
                hits[way][task].append(int(each.argmax()) == _label(row))
                losses[way].append(-float(torch.as_tensor(each).log_softmax(0)[_label(row)]))
    _heading()
    for way in renderers:
        _show(f"{way}: loss {fmean(losses[way]):.3f}", hits[way])
    yield True


def _read_with(model: ResolvedModel, words: WordReplies | None = None) -> ResolvedModel:
    spec = model.manifest.spec
    template = spec.template.model_copy(update={"words": words})
    return model.with_manifest(spec=spec.model_copy(update={"template": template}))


def replies(bench: Bench) -> Verdicts:
    """Letters against the options' own words, on training rows. It has no target."""
    records = bench.records("train", bench.train_questions, MENU_TASKS)
    model = fetch_model(f"chat:{bench.model}")
    _heading(MENU_TASKS)
    _show("The majority answer", _majority(records))
    _show("Letters", _ours(_read_with(model), records, bench.precision))
    for weight in (0, 0.75):
        words = WordReplies(from_options={"choice": 2, "score": 2}, prior_weight=weight)
        _show(f"Words, prior {weight}", _ours(_read_with(model, words), records, bench.precision))
    yield True


def _majority(records: dict[str, list[Record]]) -> Hits:
    commonest = {task: Counter(map(_label, rows)).most_common(1)[0][0] for task, rows in records.items()}
    return {task: [_label(row) == commonest[task] for row in rows] for task, rows in records.items()}


def _find_clearly_worse(ours: Hits, theirs: Hits) -> list[str]:
    gains = {task: np.subtract(ours[task], theirs[task], dtype=float) for task in ours}
    return [task for task, each in gains.items() if each.mean() + 1.96 * stdev(each) / len(each) ** 0.5 < 0]


@cache
def _untrained(bench: Bench, task: str) -> tuple[list[Prediction], list[bool]]:
    """Returns the chat model's predictions for a task's test rows, and whether each is right."""
    predictions = _predict(bench, bench.records("test", TEST_QUESTIONS, [task])[task])
    return predictions, [each.answer == each.gold for each in predictions]


def _predict(bench: Bench, records: list[Record]) -> list[Prediction]:
    model = fetch_model(f"chat:{bench.model}").with_manifest(precision=bench.precision)
    return LocalPredictor().predict(model, [("", record) for record in records])


def accuracy(bench: Bench) -> Verdicts:
    records = bench.records("test", TEST_QUESTIONS)
    _heading()
    majority = _majority(records)
    _show("The majority answer", majority)
    ours = {task: _untrained(bench, task)[1] for task in TASKS}
    mean = _show(f"chat:{bench.model}", ours)
    # The other tasks are read by letters in any case.
    model = fetch_model(f"chat:{bench.model}")
    sizes = model.manifest.spec.template.words.from_options
    in_words = {
        task: rows
        for task, rows in records.items()
        if any(len(q.outcomes) >= sizes.get(q.type, math.inf) for q in rows[0].questions.values())
    }
    letters = ours | _ours(_read_with(model), in_words, bench.precision)
    _show("The same, by letters alone", letters)
    yield _judged(f"SST-5 with no labels: {fmean(ours['sst5']):.3f}", "0.35", fmean(ours["sst5"]) >= 0.35)
    low = [task for task in TASKS if sum(ours[task]) < sum(majority[task])]
    low += _find_clearly_worse(ours, letters)
    line = f"The mean is {mean:.3f}. Under the majority, or clearly under letters: {', '.join(low) or 'none'}"
    yield _judged(line, "0.69, and none", mean >= 0.69 and not low)


def peer(bench: Bench) -> Verdicts:
    _heading()
    ours = {task: _untrained(bench, task)[1] for task in TASKS}
    gc.collect()
    theirs = _theirs(bench.model, bench.records("test", TEST_QUESTIONS))
    is_higher = _show(f"chat:{bench.model}", ours) > _show("transformers' pipeline", theirs)
    worse = _find_clearly_worse(ours, theirs)
    line = f"Clearly worse on {', '.join(worse) or 'none'}"
    yield _judged(line, "a higher mean, and nowhere clearly worse", is_higher and not worse)


def few_labels(bench: Bench) -> Verdicts:
    """What `calibrate` fits to each of several draws of 30 training rows."""
    labelled = _predict(bench, bench.records("train", DRAWS * FEW_LABELS, ["sst5"])["sst5"])
    tested, _ = _untrained(bench, "sst5")
    accuracies = []
    for draw in range(DRAWS):
        fitted = calibration.fit(labelled[draw::DRAWS])
        accuracies.append(fmean(each.log_probabilities(fitted).argmax() == each.gold for each in tested))
    line = f"SST-5 with 30 labels: {fmean(accuracies):.3f} ({min(accuracies):.3f} to {max(accuracies):.3f})"
    yield _judged(line, "0.42", fmean(accuracies) >= 0.42)


def _train(folder: Path, rows: list[Record], recipe: dict[str, Any]) -> str:
    folder.mkdir()
    (folder / "rows.jsonl").write_text("".join(f"{row.as_json()}\n" for row in rows))
    shares = dict.fromkeys(("validation", "calibration", "test"), 0)
    recipe = recipe | {"name": "labels", "sources": [{"files": "rows.jsonl"}], "splits": shares}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    command = [sys.executable, "-m", "branchwise_cli", "train", str(folder / "recipe.yaml"), "--json"]
    printed = subprocess.check_output(
        command, env=os.environ | {"BRANCHWISE_HOME": str(folder.parent / "home")}
    )
    return json.loads(printed)["checkpoint"]


def labels(bench: Bench) -> Verdicts:
    """A `head` stage on 200 training rows of each task, beside the default encoder's."""
    trained, tested = bench.records("train", LABELS), bench.records("test", TEST_QUESTIONS)
    train = {"tune": "head", "precision": PRECISION}
    ours: Hits = {}
    encoders: Hits = {}
    with tempfile.TemporaryDirectory() as root:
        for task in TASKS:
            own = {task: tested[task]}
            encoders |= _ours(
                _train(Path(root, f"{task}-encoder"), trained[task], {"backbone": ENCODER}), own, "fp32"
            )
            if (
                len({str(question.criteria) for row in trained[task] for question in row.questions.values()})
                > 1
            ):
                ours[task] = _untrained(bench, task)[1]  # a menu that varies gets no exact fit
                continue
            checkpoint = _train(
                Path(root, task), trained[task], {"start_from": f"chat:{bench.model}", "train": train}
            )
            ours |= _ours(checkpoint, own, bench.precision)
            print(f"{task}: {fmean(ours[task]):.3f}", flush=True)
    _heading()
    mean = _show(f"chat:{bench.model}, 200 labels", ours)
    _show("The encoder, 200 labels", encoders)
    yield _judged(f"SST-5 with 200 labels: {fmean(ours['sst5']):.3f}", "0.47", fmean(ours["sst5"]) >= 0.47)
    yield _judged(f"The mean with 200 labels: {mean:.3f}", "0.74", mean >= 0.74)


def long_menu(bench: Bench) -> Verdicts:
    """Banking77's 77 options, with no labels. It has no target."""
    records = bench.records("test", TEST_QUESTIONS, ["banking77"])
    _heading(list(records))
    _show(f"base:{ENCODER}", _ours(f"base:{ENCODER}", records, "fp32"))
    _show(f"chat:{bench.model}, {bench.precision}", _ours(f"chat:{bench.model}", records, bench.precision))
    yield True


def _long_request(tokenizer: Any, seed: int) -> dict[str, Any]:
    """A state of 512 tokens, with a Choice of 4 options, a Noul and a Score of 3 levels in turn."""
    kinds: list[dict[str, Any]] = [
        {"type": "choice", "criteria": dict.fromkeys(["field", "shed", "hill", "pond"])},
        {"type": "noul"},
        {"type": "score", "criteria": ["low", "medium", "high"]},
    ]
    questions = {f"q{n}": kinds[n % 3] | {"instructions": f"What of item {seed}{n} here?"} for n in range(8)}
    return {
        "state": " ".join(draw_sentences(512, tokenizer, np.random.default_rng(seed))),
        "questions": questions,
    }


def _ratio(ours: Any, theirs: Any, tokenizer: Any, repeats: int) -> tuple[float, float]:
    """Returns our seconds and how many times as fast that is."""
    warm_up = {"state": "A field.", "questions": {"q": {"type": "noul", "instructions": "Is it?"}}}
    ours(warm_up)
    theirs(warm_up)
    requests = [_long_request(tokenizer, seed) for seed in range(repeats)]
    times = [(seconds(partial(ours, request)), seconds(partial(theirs, request))) for request in requests]
    return median(own for own, _ in times), median(other / own for own, other in times)


def speed(bench: Bench) -> Verdicts:
    _, tokenizer = load_tokenizer(fetch_model(f"chat:{bench.model}").manifest.spec.backbone)
    decider = Decider.load(f"chat:{bench.model}", precision=PRECISION)
    pipeline = transformers.pipeline("decision", model=bench.model, dtype=DTYPE)
    own, ratio = _ratio(decider.decide, pipeline, tokenizer, bench.repeats)
    yield _judged(
        f"8 questions on 512 tokens, {PRECISION}: {own:.2f} s, {ratio:.1f}x the pipeline", "5x", ratio >= 5
    )


def hybrid(bench: Bench) -> Verdicts:
    pretrained, tokenizer = load_tokenizer(fetch_model(f"chat:{MEDIUM}").manifest.spec.backbone)
    config = transformers.AutoConfig.for_model("qwen3_5_text", vocab_size=len(pretrained), **HYBRID_SHAPE)
    with tempfile.TemporaryDirectory() as folder:
        stock = transformers.AutoModelForCausalLM.from_config(config).eval()
        stock.save_pretrained(folder)
        pretrained.save_pretrained(folder)
        decider = Decider.load(f"chat:{folder}", precision="fp32")
        # Given the folder, the pipeline would build a far larger `jev` model from its defaults.
        pipeline = transformers.pipeline(
            "decision", model=stock, tokenizer=pretrained, decision_config=DecisionConfig()
        )
        own, ratio = _ratio(decider.decide, pipeline, tokenizer, bench.repeats)
    yield _judged(
        f"The same on Qwen3.5-0.8B's shape, fp32: {own:.2f} s, {ratio:.1f}x one call each", "4x", ratio >= 4
    )


def tuning(bench: Bench) -> Verdicts:
    records = bench.records("test", TEST_QUESTIONS)
    _heading()
    before = _ours(f"chat:{MEDIUM}", records)
    _show(f"chat:{MEDIUM}", before)
    with tempfile.TemporaryDirectory() as home:
        overrides = [f"data_root={bench.data}", f"train.precision={PRECISION}", "--json"]
        command = [sys.executable, "-m", "branchwise_cli", "train", RECIPES / "ag_news-chat.yaml", *overrides]
        printed = subprocess.check_output(list(map(str, command)), env=os.environ | {"BRANCHWISE_HOME": home})
        after = _ours(json.loads(printed)["checkpoint"], records)
    _show("Tuned on AG News", after)
    gain, *others = (fmean(after[task]) - fmean(before[task]) for task in TASKS)
    line = f"{gain:+.3f} on AG News; elsewhere {fmean(others):+.3f} on average, {min(others):+.3f} at worst"
    yield _judged(line, "a gain, and at most 0.03 lost", gain > 0 and min(others) >= -0.03)


def reranking(bench: Bench) -> Verdicts:
    """TREC-QA's test queries that have a right and a wrong answer, against stock batches sorted by length."""
    table = pandas.read_csv(bench.data / "trecqa" / "trecqa_test.csv", na_filter=False)
    queries = [rows for _, rows in table.groupby("qtext", sort=False) if rows.label.nunique() == 2]
    requests = [
        {
            "state": rows.qtext.iloc[0],
            "questions": {
                "q": {"type": "choice", "criteria": {f"p{n}": text for n, text in enumerate(rows.atext)}}
            },
        }
        for rows in queries
    ]
    pairs = pandas.concat(queries)[["qtext", "atext"]].to_numpy().tolist()
    pretrained = transformers.AutoTokenizer.from_pretrained(RERANKER)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER).eval()

    @torch.inference_mode()
    def score(size: int) -> np.ndarray:
        order = np.argsort([len(query) + len(answer) for query, answer in pairs])
        scores = np.empty(len(pairs))
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            inputs = pretrained([pairs[row] for row in rows], padding=True, return_tensors="pt")
            scores[rows] = stock(**inputs).logits[:, 0].numpy()
        return scores

    model = fetch_model(f"base:{RERANKER}")
    engine = model.engine()
    rendered = [engine.renderer.render(Request.model_validate(request)) for request in requests]
    ours = [logits for (logits,) in engine.logits(rendered)]
    gap = np.abs(np.concatenate(ours) - score(32)).max()
    top = fmean(rows.label.iloc[logits.argmax()] for rows, logits in zip(queries, ours, strict=True))
    line = f"{len(queries)} queries: the top answer is right for {top:.3f}, and scores differ by {gap:.1e}"
    yield _judged(line, "1e-4", gap <= 1e-4)
    ratios = []
    for _ in range(bench.repeats):
        own = seconds(partial(Decider(model, EngineSettings()).decide_many, requests))
        ratios.append(min(seconds(partial(score, size)) for size in (16, 64)) / own)
    yield verdict("Over transformers, in fp32", ratios, min_value=2)


PARTS = {
    part.__name__: part
    for part in (
        ways,
        replies,
        accuracy,
        peer,
        few_labels,
        labels,
        long_menu,
        speed,
        hybrid,
        tuning,
        reranking,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds a folder for each task")
    parser.add_argument("--model", default=LARGE)
    parser.add_argument(
        "--train-questions", type=int, default=50, help="of each task, for `ways` and `replies`"
    )
    parser.add_argument(
        "--precision", choices=("fp32", "bf16", "int8"), default=PRECISION, help="of the chat model's answers"
    )
    parser.add_argument("--repeats", type=int, default=3, help="for `speed` and `hybrid`")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    bench = Bench(
        arguments.data.resolve(),
        arguments.model,
        arguments.train_questions,
        arguments.repeats,
        arguments.precision,
    )
    verdicts = [is_met for name in arguments.only for is_met in PARTS[name](bench)]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
