"""Inference in the `apart` layout on ONNX Runtime. It needs no torch.

Shapes: S states, W windows, T their padded length, L layers that are read, E model width, P options, R rows
of the option table.
"""

import os
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from operator import call
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from branchwise.model.encoder.apart.render import (
    ApartQuestion,
    ApartRenderer,
    WindowedText,
    aparts,
    distinct_windows,
)
from branchwise.model.engine import BetweenPasses, Engine, Passes
from branchwise.model.onnx import BLEND, EMBEDDINGS, ENCODER, HEAD, INT8_ENCODER
from branchwise.model.rendering import Rendered
from branchwise.model.scores import Scores
from branchwise.model.spec import ModelSpec
from branchwise.model.tokenizer import SafeTokenizer, Tokens
from branchwise.model.words import WordWeights

# Larger passes take more memory, and are hardly faster.
PASS_TOKENS = 128
REQUESTS_AT_A_TIME = 1024
MAX_CLASSIFIERS = 256


def _open(graph: Path) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it would report to its makers, and reads this once
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    # Whole passes run side by side instead. That is faster, and no thread is left to spin or lost in a fork.
    settings.intra_op_num_threads = 1
    # It would keep a plan for every shape of pass.
    settings.enable_mem_pattern = False
    return onnxruntime.InferenceSession(graph, settings, ["CPUExecutionProvider"])


def _count_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (int(asked) if asked.isdecimal() else 0) or cores or 1


def _split_passes(windows: Sequence[Tokens]) -> Iterator[Sequence[Tokens]]:
    """Takes windows in rising length, so that little of a pass is padding."""
    start = 0
    for end, window in enumerate(windows):
        if end > start and (end + 1 - start) * len(window) > PASS_TOKENS:
            yield windows[start:end]
            start = end
    yield windows[start:]


class _Embeddings:
    """Reads tokens' rows from their file. They are half of a small encoder, and few are ever needed."""

    def __init__(self, path: Path) -> None:
        mapped = np.load(path, "r")
        self._start, self._row_bytes = mapped.offset, mapped.strides[0]
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)

    def read(self, windows: Sequence[Tokens]) -> dict[int, bytes]:
        size, tokens = self._row_bytes, set(chain.from_iterable(windows))
        return {token: os.pread(self._file, size, self._start + token * size) for token in tokens}


class OnnxEngine(Engine):
    """Answers from the graphs that `write_graphs` wrote. It remembers each question's classifier."""

    min_pass_tokens = PASS_TOKENS
    num_graphs = 0
    renderer: ApartRenderer
    cache: dict[bytes, np.ndarray]

    def __init__(self, folder: Path, spec: ModelSpec, tokenizer: SafeTokenizer, is_int8: bool) -> None:
        self.renderer = ApartRenderer(tokenizer, spec)
        self.cache = {}
        self._encoder = _open(folder / (INT8_ENCODER if is_int8 else ENCODER))
        self._embeddings = _Embeddings(folder / EMBEDDINGS)
        self._head = _open(folder / HEAD)
        self._threads = _count_threads()
        blend = load_file(folder / BLEND)
        self._layers_DR = blend["layers"]
        self._words = WordWeights(blend["hashes"], blend["weights"])

    def _group(self, requests: Sequence[Rendered]) -> Iterator[Sequence[Rendered]]:
        for start in range(0, len(requests), REQUESTS_AT_A_TIME):
            yield requests[start : start + REQUESTS_AT_A_TIME]

    def passes(self, requests: Sequence[Rendered], pack_tokens: int | None = None) -> Passes:
        asked = [pair for request in aparts(requests) for pair in request.asked]
        states = [state for state, _ in asked]
        vectors_SLE = self._encode(states)
        last_SE = vectors_SLE[:, -1]
        added_SR = self._words.weigh_states([one.prose for one in states], [one.columns for one in states])
        if len(self._layers_DR):
            added_SR += _multiply(vectors_SLE[:, :-1].reshape(len(states), -1), self._layers_DR)

        # States that were rendered with the same questions share one list of them.
        alike: dict[int, list[int]] = {}
        for row, (_, questions) in enumerate(asked):
            alike.setdefault(id(questions), []).append(row)
        by_row: dict[int, np.ndarray] = {}
        for rows in alike.values():
            questions = asked[rows[0]][1]
            classifiers_PC = np.concatenate([self._classify(question) for question in questions])
            logits_SP = _multiply(last_SE[rows], classifiers_PC[:, :-1].T) + classifiers_PC[:, -1]
            logits_SP += added_SR[rows].take(np.concatenate([one.row_array for one in questions]), 1)
            by_row.update(zip(rows, logits_SP, strict=True))
        logits = np.concatenate([by_row[row] for row in range(len(asked))])
        yield Scores(logits, [request.outcome_counts for request in requests], last_SE)

    def _classify(self, question: ApartQuestion) -> np.ndarray:
        if question.key not in self.cache:
            if len(self.cache) >= MAX_CLASSIFIERS:
                self.cache.clear()
            vectors = self._encode(question.texts)[:, -1]
            inputs = {"instructions": vectors[:1], "options": vectors[1:], "rows": question.row_array}
            (self.cache[question.key],) = self._head.run(None, inputs)
        return self.cache[question.key]

    def _encode(self, texts: Sequence[WindowedText]) -> np.ndarray:
        """Returns (S, L, E): each text's unit vector in each layer. Its windows are pooled together."""
        windows = distinct_windows(texts)
        passes = list(_split_passes(windows))
        run = partial(self._sum_windows, self._embeddings.read(windows))
        if len(passes) == 1 or self._threads == 1:
            sums = list(map(run, passes))
        else:
            with ThreadPoolExecutor(self._threads) as threads:
                sums = list(threads.map(run, passes[::-1]))[::-1]
        sums_by_window = dict(zip(windows, chain.from_iterable(sums), strict=True))
        pooled_SLE = np.stack([sum(map(sums_by_window.__getitem__, text.windows)) for text in texts])
        return np.asarray(pooled_SLE / np.maximum(np.linalg.norm(pooled_SLE, axis=2, keepdims=True), 1e-12))

    def _sum_windows(self, embedded: dict[int, bytes], windows: Sequence[Tokens]) -> np.ndarray:
        lengths_W = np.array(list(map(len, windows)))
        mask_WT = (np.arange(lengths_W[-1]) < lengths_W[:, None]).astype(np.int64)
        # Any token will do as padding, since it is masked.
        padded = (window + window[:1] * (len(windows[-1]) - len(window)) for window in windows)
        rows = b"".join(map(embedded.__getitem__, chain.from_iterable(padded)))
        embedded_WTE = np.frombuffer(rows, np.float32).reshape(*mask_WT.shape, -1)
        (sums_WLE,) = self._encoder.run(None, {"embedded": embedded_WTE, "mask": mask_WT})
        return np.asarray(sums_WLE)

    def warm_up(self, between_passes: BetweenPasses = call) -> None:
        """It compiles nothing."""

    def clear_cache(self) -> None:
        self.cache.clear()


def _multiply(rows_SK: np.ndarray, weights_KN: np.ndarray) -> np.ndarray:
    """Goes row by row. A whole product would wake BLAS's threads, which then spin on the encoder's cores."""
    return np.asarray(np.matmul(rows_SK[:, None], weights_KN)[:, 0])
