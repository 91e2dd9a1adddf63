"""Explanations by occlusion: a span decided an answer if the answer is less probable without it.

It needs only a model's answers to variants of the state, so it serves every family and tier. Whoever runs the
model carries each `VariantBatch`, as with a `Referral`.

A short state loses each word in turn. That would cost a long one too much, so each of its sentences is first
read alone, and only the best few are left out of the whole.
"""

import math
from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from branchwise.contract.answers import QuestionWarning, Wire, find_top, get_probabilities
from branchwise.contract.json import as_text
from branchwise.decision.parts import Parts
from branchwise.errors import InputError
from branchwise.formats.manifest import Manifest

MAX_SPANS = 5
MAX_EXPLAINED_ANSWERS = 64
MAX_EXPLAINED_CHARACTERS = 100_000
MAX_WORDS = 32
"""The most parts that are left out one at a time."""
MAX_SENTENCES = 64
MAX_CANDIDATES = 8
# In log-odds. A span must lower them by this much, and by this share of what the strongest does.
MIN_FALL = 0.02
MIN_SHARE = 1 / 3
# In probability. If no span does as much alone, several are left out together.
MIN_EFFECT = 0.05
MAX_TOGETHER = 12
# Words are named in place of their sentence if they have this share of its effect.
SHARE_OF_SENTENCE = 0.5
NOT_EXPLAINED = QuestionWarning(
    type="not_explained", message="Another endpoint gave this answer, so it has no explanation."
)

Variant = tuple[range, ...]
"""The runs of a state's parts that are kept."""
Steps = Generator[list[Variant], list[float], Any]
"""Yields variants, and is sent the answer's probability for each."""


def require_explainable(states: Sequence[Any], num_questions: int) -> None:
    if (answers := len(states) * num_questions) > MAX_EXPLAINED_ANSWERS:
        raise InputError(
            f"x_explain: this asks for {answers:,} explanations, and the limit is {MAX_EXPLAINED_ANSWERS}. "
            "Ask fewer questions, or about fewer states, at a time."
        )
    if (size := num_questions * sum(len(as_text(state)) for state in states)) > MAX_EXPLAINED_CHARACTERS:
        raise InputError(
            f"x_explain: the state, counted once for each question, has {size:,} characters, and the limit "
            f"is {MAX_EXPLAINED_CHARACTERS:,}. Ask fewer questions at a time, or shorten it."
        )


def _log_odds(p: float) -> float:
    return math.log(max(p, 1e-300) / max(1 - p, 1e-16))


def _split(run: range, count: int) -> list[range]:
    count = min(count, len(run))
    return [run[len(run) * index // count : len(run) * (index + 1) // count] for index in range(count)]


def _join(runs: Iterable[range]) -> Variant:
    joined: list[range] = []
    for run in sorted(filter(None, runs), key=lambda run: run.start):
        if joined and joined[-1].stop >= run.start:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, run.stop))
        else:
            joined.append(run)
    return tuple(joined)


def _without(variant: Variant, gap: range) -> Variant:
    before = (range(run.start, min(run.stop, gap.start)) for run in variant)
    return _join([*before, *(range(max(run.start, gap.stop), run.stop) for run in variant)])


def _measure_falls(variant: Variant, runs: Sequence[range]) -> Steps:
    """Returns how far the log-odds fall without each run."""
    whole, *others = yield [variant, *(_without(variant, run) for run in runs)]
    return {run: _log_odds(whole) - _log_odds(p) for run, p in zip(runs, others, strict=True)}


def _pick_strongest(falls: Mapping[range, float]) -> list[range]:
    floor = max(MIN_FALL, MIN_SHARE * max(falls.values(), default=0))
    return sorted((run for run in falls if falls[run] >= floor), key=lambda run: -falls[run])[:MAX_SPANS]


def _split_at_fields(parts: Parts, runs: Iterable[range], count: int = MAX_SPANS) -> list[range]:
    return [own for run in runs for own in parts.list_fields(run)][:count]


def _list_sentences(parts: Parts) -> list[range]:
    """Returns a long state's sentences. A long one is split, and if there are too many they are joined."""
    longest = max(2, min(2 * MAX_WORDS, len(parts) // 4))
    runs = [run for own in parts.list_sentences() for run in _split(own, math.ceil(len(own) / longest))]
    starts = [runs[group.start].start for group in _split(range(len(runs)), MAX_SENTENCES)]
    return [range(*bounds) for bounds in pairwise([*starts, len(parts)])]


def _find_context(parts: Parts) -> list[range]:
    """Returns a long state's short fields. One, like a query beside a passage, may give the rest meaning."""
    short = [run for run in parts.list_fields() if len(run) <= MAX_WORDS]
    return short if sum(map(len, short)) <= MAX_WORDS else []


def _screen_sentences(parts: Parts, context: Sequence[range]) -> Steps:
    """Returns the sentences that are worth leaving out of the whole state."""
    runs = _list_sentences(parts)
    if len(runs) <= MAX_CANDIDATES:
        return runs
    kept = [run for run in runs if any(run.start in own for own in context)][: MAX_CANDIDATES // 2]
    alone = yield [_join([*context, run]) for run in runs]
    ranked = [run for _, run in sorted(zip(alone, runs, strict=True), key=lambda pair: -pair[0])]
    return list(dict.fromkeys([*kept, *ranked]))[:MAX_CANDIDATES]


def _narrow(parts: Parts, whole: Variant, context: Sequence[range], falls: Mapping[range, float]) -> Steps:
    """Returns the strongest sentences. The first gives way to its words, if a few do its work."""
    best, *others = _pick_strongest(falls)
    words = yield from _measure_falls(_join([*context, best]), _split(best, MAX_WORDS))
    phrases = yield from _measure_falls(whole, _split_at_fields(parts, _join(_pick_strongest(words))))
    if max(phrases.values(), default=0) < SHARE_OF_SENTENCE * falls[best]:
        return [best, *others]
    return _pick_strongest({run: falls[run] for run in others} | phrases)


def _describe_each(parts: Parts, whole: Variant, runs: Sequence[range]) -> Steps:
    p, *others = yield [whole, *(_without(whole, run) for run in runs)]
    ranked = sorted(zip(others, runs, strict=True), key=lambda pair: pair[0])
    return [parts.describe(run) | {"effect": p - without} for without, run in ranked if without < p]


def _search_together(parts: Parts, whole: Variant, falls: Mapping[range, float]) -> Steps:
    """Returns spans that repeat each other, so that the answer falls only without them all."""
    ranked = sorted(falls, key=lambda run: -falls[run])[:MAX_TOGETHER]
    p, *others = yield list(accumulate(ranked, _without, initial=whole))
    if p - min(others) < MIN_EFFECT:
        return []
    enough = max(MIN_EFFECT, (p - min(others)) / 2)
    runs = ranked[: next(count for count, without in enumerate(others, 1) if p - without >= enough)]
    for spare in runs[-2::-1]:  # one that ranked high by chance adds nothing
        fewer = [run for run in runs if run != spare]
        (without,) = yield [reduce(_without, fewer, whole)]
        runs = fewer if p - without >= enough else runs
    runs = _split_at_fields(parts, _join(runs), MAX_TOGETHER)
    (without,) = yield [reduce(_without, runs, whole)]
    shared = {"effect": p - without} | ({"together": True} if len(runs) > 1 else {})
    return [parts.describe(run) | shared for run in runs] if without < p else []


def _is_telling(spans: Sequence[Wire]) -> bool:
    return bool(spans) and spans[0]["effect"] >= MIN_EFFECT


def _search(parts: Parts) -> Steps:
    """Returns the spans of one answer."""
    if not len(parts):
        return []
    whole = (range(len(parts)),)
    is_short = len(parts) <= MAX_WORDS
    context = _find_context(parts)
    runs = _split(whole[0], MAX_WORDS) if is_short else (yield from _screen_sentences(parts, context))
    falls = yield from _measure_falls(whole, runs)
    spans = []
    if strongest := _pick_strongest(falls):
        chosen = _join(strongest) if is_short else (yield from _narrow(parts, whole, context, falls))
        spans = yield from _describe_each(parts, whole, _split_at_fields(parts, chosen))
    if _is_telling(spans):
        return spans
    if is_short and len(sentences := parts.list_sentences()) > 1:
        strongest = _pick_strongest((yield from _measure_falls(whole, sentences)))
        if _is_telling(in_sentences := (yield from _describe_each(parts, whole, strongest))):
            return in_sentences
    return (yield from _search_together(parts, whole, falls)) or spans


class VariantBatch(NamedTuple):
    """Variants of a state, which one tier is to answer by itself."""

    is_escalated: bool
    """Whether that tier is the larger model."""
    question_ids: Sequence[str]
    variants: Sequence[Variant]
    states: Sequence[Any]


class SpanSearch:
    """Looks for the spans that decided a response. Its owner notes every listed batch, until none is left.

    Each question has its own steps, so that its siblings change nothing. They share equal variants.
    """

    def __init__(self, state: Any, response: Wire, manifest: Manifest) -> None:
        self._answers = response["answers"]
        self._parts = Parts(state, manifest.spec)
        is_remote = manifest.escalation and manifest.escalation.endpoint
        self._steps = {
            name: _search(self._parts)
            for name, answer in self._answers.items()
            if not (is_remote and "x_escalated" in answer)
        }
        self._wanted: dict[str, list[Variant]] = {}
        self._known: dict[tuple[str, Variant], float] = {}
        self.spans: dict[str, list[Wire]] = {}

    def list_batches(self) -> list[VariantBatch]:
        askers = defaultdict(list)
        for name in self._steps:
            for variant in self._advance(name):
                askers["x_escalated" in self._answers[name], variant].append(name)
        alike = defaultdict(list)
        for (is_escalated, variant), names in askers.items():
            alike[is_escalated, tuple(names)].append(variant)
        return [VariantBatch(*key, own, list(map(self._parts.keep, own))) for key, own in alike.items()]

    def _advance(self, name: str) -> list[Variant]:
        """Returns the variants that a question's next step needs, or none once it has its spans."""
        while name not in self.spans:
            wanted = self._wanted.get(name, [])
            if unknown := [one for one in dict.fromkeys(wanted) if (name, one) not in self._known]:
                return unknown
            try:
                sent: Any = [self._known[name, variant] for variant in wanted] or None
                self._wanted[name] = self._steps[name].send(sent)
            except StopIteration as done:
                self.spans[name] = done.value
        return []

    def note(self, batch: VariantBatch, responses: Sequence[Wire]) -> None:
        for name in batch.question_ids:
            top, _ = find_top(self._answers[name])
            for variant, response in zip(batch.variants, responses, strict=True):
                self._known[name, variant] = get_probabilities(response["answers"][name])[top]

    def add_to(self, response: Wire) -> Wire:
        """Returns a copy of the response with the explanations."""
        answers = {
            name: answer | {"x_explanation": self.spans[name]}
            if name in self.spans
            else answer | {"x_warnings": [*answer.get("x_warnings", ()), NOT_EXPLAINED.model_dump()]}
            for name, answer in response["answers"].items()
        }
        return response | {"answers": answers}
