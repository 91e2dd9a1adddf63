"""The checks that are reported: how far answers move with what should not matter, and recall in long text."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from branchwise.contract.hashing import stable_hash
from branchwise.contract.requests import MAX_OPTIONS, Choice, Request
from branchwise.errors import TokenLimitError
from branchwise.model.engine import Engine
from branchwise.model.filler import draw_sentences
from branchwise.model.rendering import Renderer
from branchwise.quality.checks.mechanism import SECRETS, log_odds, make_request
from branchwise.quality.results import Check

ORDERS = 4
IRRELEVANT = "the history of beekeeping"
DEPTHS = {"north": 0.0, "east": 0.25, "south": 0.5, "west": 0.75, "garden": 1.0}

Asked = tuple[Any, Choice]
"""A state, and a question about it."""


def alone(state: Any, question: Choice, criteria: dict[str, Any] | None = None) -> Request:
    changed = question.model_copy(update={"criteria": criteria or question.criteria})
    return Request.model_construct(state=state, questions={"q": changed})


def _logits(engine: Engine, renderer: Renderer, requests: Iterable[Request]) -> list[Tensor]:
    scores = engine.logits([renderer.render(request) for request in requests])
    return [torch.from_numpy(row).double() for (row,) in scores]


def _reordered(question: Choice, number: int) -> dict[str, Any]:
    """Returns the options shuffled alike for every record with this menu, so that they still share it."""
    return dict(sorted(question.criteria.items(), key=lambda option: stable_hash(f"{number} {option[0]}")))


def option_order(engine: Engine, asked: Sequence[Asked]) -> Check:
    """Measures how often the options' order changes the winner: as served, and with no canonical order."""
    if not asked:
        return {"questions": 0}
    requests = [
        alone(state, question, _reordered(question, number))
        for state, question in asked
        for number in range(ORDERS)
    ]

    def flip_rate(renderer: Renderer) -> float:
        rows = zip(requests, _logits(engine, renderer, requests), strict=True)
        winners = [request.questions["q"].outcomes[int(row.argmax())] for request, row in rows]
        by_question = (winners[start : start + ORDERS] for start in range(0, len(winners), ORDERS))
        return sum(len(set(names)) > 1 for names in by_question) / len(asked)

    raw = flip_rate(engine.renderer.as_listed)
    served = flip_rate(engine.renderer) if engine.renderer.spec.canonical_order else raw
    return {"questions": len(asked), "flip_rate": served, "raw_flip_rate": raw}


def menu_subset(engine: Engine, asked: Sequence[Asked]) -> Check:
    """Measures how answers move when a menu shrinks to about half, or to two or three, keeping its winner."""
    if not asked:
        return {"questions": 0}
    wholes = _logits(engine, engine.renderer, (alone(*pair) for pair in asked))
    requests = []
    expected = []
    for (state, question), whole in zip(asked, wholes, strict=True):
        names = question.outcomes
        order = list(_reordered(question, 0))
        winner = names[int(whole.argmax())]
        # Records that share a menu then share its halves, which are computed once.
        for parts in {2, max(2, len(names) // 2)}:
            part = order[order.index(winner) % parts :: parts]
            if len(part) < 2:
                part = order[:2]
            kept = [name for name in names if name in part]
            requests.append(alone(state, question, {name: question.criteria[name] for name in kept}))
            expected.append((whole[[names.index(name) for name in kept]], kept.index(winner)))
    pairs = list(zip(expected, _logits(engine, engine.renderer, requests), strict=True))
    flip_rate = fmean(int(after.argmax()) != winner for (_, winner), after in pairs)
    shift = fmean(abs(log_odds(after, at) - log_odds(before, at)) for (before, at), after in pairs)
    return {"questions": len(asked), "subsets": len(requests), "flip_rate": flip_rate, "shift": shift}


def irrelevant_option(engine: Engine, asked: Sequence[Asked]) -> Check:
    """Measures how an unrelated option changes the top two's log-odds, before any temperature."""
    plain = []
    widened = []
    for state, question in asked:
        if 2 <= len(question.criteria) < MAX_OPTIONS and IRRELEVANT not in question.criteria:
            with suppress(TokenLimitError):
                wider = alone(state, question, question.criteria | {IRRELEVANT: None})
                engine.renderer.render(wider)
                plain.append(alone(state, question))
                widened.append(wider)
    if not plain:
        return {"questions": 0}
    shifts = []
    logits = (_logits(engine, engine.renderer, requests) for requests in (plain, widened))
    for before, after in zip(*logits, strict=True):
        top = before.topk(2).indices
        shifts.append(abs(float(after[top].diff() - before[top].diff())))
    return {"questions": len(shifts), "mean": fmean(shifts), "p90": float(np.quantile(shifts, 0.9))}


def needle(engine: Engine, lengths: Sequence[int], trials: int) -> Check:
    """Measures recall of passwords in filler. A state has one at each depth, for one pass. Chance is 0.25."""
    rng = np.random.default_rng(0)
    renderer = engine.renderer
    cells = []
    menu = {"type": "choice", "criteria": dict.fromkeys(SECRETS)}
    wording = "What is the password for the {} door?"
    questions = {door: menu | {"instructions": wording.format(door)} for door in DEPTHS}
    if renderer.spec.is_schema_first(make_request("", questions).questions["north"]):
        lengths = lengths[:-1] or lengths  # each question then computes the state again
    for tokens in lengths:
        secrets = rng.integers(len(SECRETS), size=(trials, len(DEPTHS)))
        rendered = []
        with suppress(TokenLimitError):  # a length past the model's context is left out
            for trial_secrets in secrets:
                sentences = draw_sentences(tokens - 12 * len(DEPTHS), renderer.tokenizer, rng)
                count = len(sentences)
                for (door, depth), secret in reversed(list(zip(DEPTHS.items(), trial_secrets, strict=True))):
                    fact = f"The password for the {door} door is {SECRETS[secret]}."
                    sentences.insert(round(depth * count), fact)
                rendered.append(renderer.render(make_request(" ".join(sentences), questions)))
            answers = engine.logits(rendered).logits.reshape(*secrets.shape, -1).argmax(-1)
            recalls = zip(DEPTHS.values(), (answers == secrets).mean(0).tolist(), strict=True)
            cells += [{"tokens": tokens, "depth": depth, "recall": recall} for depth, recall in recalls]
    overall: Check = {"recall": fmean(cell["recall"] for cell in cells)} if cells else {}
    return overall | {"trials": trials, "cells": cells}
