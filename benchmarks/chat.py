"""`make bench-chat`: models that need no training, against transformers' own decision pipeline.

It exits with status 1 if a target is missed.
"""

import argparse
import gc
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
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
from branchwise.loading.resolve import fetch_model
from branchwise.model.compute import has_bf16
from branchwise.model.family import get_family
from branchwise.model.filler import draw_sentences
from branchwise.model.spec import EngineSettings, Precision
from branchwise_pipelines.ingest.preview import kept_entries
from branchwise_pipelines.recipe.load import load_recipe
from timing import seconds, verdict

RECIPES = Path(__file__).parent.parent / "pipelines" / "recipes"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TASKS = ("ag_news", "boolq", "cosmosqa", "sst5", "sms_spam")
TEST_QUESTIONS = 200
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

    def records(self, split: str, count: int) -> dict[str, list[Record]]:
        """Returns a seeded sample of each task's file for that split."""
        sampled = {}
        for task in TASKS:
            recipe = load_recipe(RECIPES / f"{task}.yaml", [f"data_root={self.data}"])
            (source,) = recipe.sources
            source.files = {name: files for name, files in source.files.items() if name == split}
            entries = random.Random(0).sample(kept_entries(recipe), count)
            sampled[task] = [Record.model_validate_json(entry["record"]) for entry in entries]
        return sampled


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


def _ours(model: str, records: dict[str, list[Record]]) -> Hits:
    decider = Decider.load(model, precision=PRECISION)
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
    print(f"{who:<50}" + "".join(f"{value:>10.3f}" for value in [*accuracies, fmean(accuracies)]), flush=True)
    return fmean(accuracies)


def _heading() -> None:
    print(f"{PRECISION:<50}" + "".join(f"{name:>10}" for name in [*TASKS, "mean"]))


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


def accuracy(bench: Bench) -> Verdicts:
    records = bench.records("test", TEST_QUESTIONS)
    _heading()
    commonest = {task: Counter(map(_label, rows)).most_common(1)[0][0] for task, rows in records.items()}
    _show(
        "The majority answer",
        {task: [_label(row) == commonest[task] for row in records[task]] for task in TASKS},
    )
    ours = _ours(f"chat:{bench.model}", records)
    our_mean = _show(f"chat:{bench.model}", ours)
    gc.collect()
    theirs = _theirs(bench.model, records)
    their_mean = _show("transformers' pipeline", theirs)
    clearly_worse = []
    for task in TASKS:
        gains = [own - other for own, other in zip(ours[task], theirs[task], strict=True)]
        if fmean(gains) + 1.96 * stdev(gains) / len(gains) ** 0.5 < 0:
            clearly_worse.append(task)
    line = (
        f"{our_mean:.3f} against {their_mean:.3f}, and clearly worse on {', '.join(clearly_worse) or 'none'}"
    )
    yield _judged(
        line, "a higher mean, and nowhere clearly worse", our_mean > their_mean and not clearly_worse
    )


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


PARTS = {part.__name__: part for part in (ways, accuracy, speed, hybrid, tuning, reranking)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds a folder for each task")
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--train-questions", type=int, default=50, help="of each task, for `ways`")
    parser.add_argument("--repeats", type=int, default=3, help="for `speed` and `hybrid`")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    bench = Bench(arguments.data.resolve(), arguments.model, arguments.train_questions, arguments.repeats)
    verdicts = [is_met for name in arguments.only for is_met in PARTS[name](bench)]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
