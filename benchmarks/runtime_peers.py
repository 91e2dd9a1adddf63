"""ONNX Runtime, OpenVINO and fastText, from text to probabilities, on what `runtime_fits.py` made.

It runs in their own environment. Each line of input holds a method of `Peers` and its arguments, and is
answered by a line of output.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Idle threads of numpy's would spin on the runtimes' cores.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import fasttext
import numpy as np
import onnxruntime
import openvino
from tokenizers import Tokenizer

CORES = len(os.sched_getaffinity(0))
ONNX, OPENVINO = "ONNX Runtime", "OpenVINO"
# As sentence-transformers runs it.
MAX_TOKENS = 256
BATCH_TOKENS = (512, 128, 256, 1024, 2048)
TUNING_TOKENS = 8000
TUNING_SINGLES = 60
INPUTS = ("input_ids", "attention_mask")
LABEL = "__label__"

Inputs = dict[str, np.ndarray]
Encode = Callable[[Sequence[Inputs]], list[np.ndarray]]
"""Returns each batch's token states."""


def timed(work: Callable[..., Any], *arguments: Any) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


class Texts:
    """Tokenises texts, batches them by length, and pools what an encoder makes of them."""

    def __init__(self, work: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(work / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MAX_TOKENS)

    def batches(self, texts: Sequence[str], batch_tokens: int) -> tuple[list[Inputs], np.ndarray]:
        """Returns the batches, longest first, and the index in `texts` of each of their rows."""
        if len(texts) == 1:  # waking the tokenizer's threads would take longer
            tokens = [self._tokenizer.encode(texts[0]).ids]
        else:
            tokens = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        order = np.argsort([-len(row) for row in tokens])
        batches = []
        start = 0
        while start < len(order):
            longest = len(tokens[order[start]])
            rows = [tokens[index] for index in order[start : start + max(1, batch_tokens // longest)]]
            ids = np.array([row + [0] * (longest - len(row)) for row in rows])
            batches.append(dict(zip(INPUTS, (ids, (ids > 0).astype(np.int64)), strict=True)))
            start += len(rows)
        return batches, order

    def vectors(self, encode: Encode, texts: Sequence[str], batch_tokens: int) -> np.ndarray:
        batches, order = self.batches(texts, batch_tokens)
        masks = (batch["attention_mask"][:, None].astype(np.float32) for batch in batches)
        sums = np.concatenate(
            [(mask @ rows)[:, 0] for mask, rows in zip(masks, encode(batches), strict=True)]
        )
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True))[np.argsort(order)]


def load_onnx(model: Path, streams: int, threads: int = CORES) -> Encode:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads // streams
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, settings)
    pool = ThreadPoolExecutor(streams)

    def encode(batches: Sequence[Inputs]) -> list[np.ndarray]:
        each = pool.map if len(batches) > 1 else map
        return list(each(lambda batch: session.run(None, batch)[0], batches))

    return encode


def load_openvino(model: Path, streams: int, floats: str, threads: int = CORES) -> Encode:
    settings = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": floats}
    compiled = openvino.Core().compile_model(model, "CPU", settings | {"ENABLE_HYPER_THREADING": True})
    queue, request = openvino.AsyncInferQueue(compiled, 2 * streams), compiled.create_infer_request()

    def encode(batches: Sequence[Inputs]) -> list[np.ndarray]:
        if len(batches) == 1:
            return [request.infer(batches[0], share_inputs=True)[0]]
        states = {}
        queue.set_callback(lambda done, index: states.update({index: done.get_output_tensor().data.copy()}))
        for index, batch in enumerate(batches):
            queue.start_async(batch, index)
        queue.wait_all()
        return [states[index] for index in range(len(batches))]

    return encode


def list_encoders(peer: str, folder: Path) -> Iterator[tuple[str, Encode]]:
    """Yields a runtime at each of its settings: on one stream or one for each core, in each precision."""
    if peer == ONNX:
        for streams in {1, CORES}:
            yield f"int8, {streams} streams", load_onnx(folder.parent / "int8.onnx", streams)
        return
    has_bf16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    for streams, floats in product({1, CORES}, ("f32", "bf16") if has_bf16 else ("f32",)):
        yield f"int8 and {floats}, {streams} streams", load_openvino(folder / "int8.xml", streams, floats)
        if floats == "bf16":
            yield f"bf16, {streams} streams", load_openvino(folder.parent / "model.onnx", streams, floats)


class Head(NamedTuple):
    """One question's regression."""

    answers: list[str]
    weights_EK: np.ndarray
    bias_K: np.ndarray

    def probabilities(self, vectors_TE: np.ndarray) -> np.ndarray:
        odds_TK = np.exp(vectors_TE @ self.weights_EK + self.bias_K)
        return odds_TK / odds_TK.sum(1, keepdims=True)


def read_heads(peer: str, folder: Path) -> dict[str, Head]:
    return {
        question: Head(answers, np.array(weights, np.float32), np.array(bias, np.float32))
        for question, (answers, weights, bias) in json.loads((folder / "heads.json").read_text())[
            peer
        ].items()
    }


@dataclass(frozen=True)
class Classifier:
    """A frozen encoder at one setting, under a regression for each question."""

    texts: Texts
    heads: dict[str, Head]
    encode: Encode
    setting: str = ""
    batch_tokens: int = BATCH_TOKENS[0]

    def __call__(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        vectors = self.texts.vectors(self.encode, texts, self.batch_tokens)
        return {question: head.probabilities(vectors) for question, head in self.heads.items()}

    def read(self, outputs: dict[str, np.ndarray]) -> dict[str, tuple[list[str], list[float]]]:
        """Returns each question's answers, and their probabilities."""
        return {
            question: ([self.heads[question].answers[best] for best in rows.argmax(1)], rows.max(1).tolist())
            for question, rows in outputs.items()
        }


def _time_token(texts: Sequence[str], way: Classifier) -> float:
    """Samples whole batches, since batching a sample would pad more than a real file does."""
    batches, _ = way.texts.batches(texts, way.batch_tokens)
    count = min(len(batches), CORES * max(2, TUNING_TOKENS // way.batch_tokens // CORES))
    sample = [batches[int((index + 0.5) * len(batches) / count)] for index in range(count)]
    tokens = sum(batch["attention_mask"].sum() for batch in sample)
    return min(timed(way.encode, sample) for _ in range(2)) / tokens


def _time_single(texts: Sequence[str], way: Classifier) -> float:
    return min(median(timed(way, [text]) for text in texts[:TUNING_SINGLES]) for _ in range(2))


def split_words(texts: Sequence[str]) -> list[str]:
    """Lowers the case and parts punctuation from words, as fastText's tutorial does."""
    joined = "\0".join(texts).lower().replace("\n", " ")
    for mark in ".!?,'/()":
        joined = joined.replace(mark, f" {mark} ")
    return joined.split("\0")


class FastText(NamedTuple):
    """One question's model. `count` is how many probabilities it gives a row, or -1 for all."""

    model: Any
    question: str
    setting: str
    count: int

    def __call__(self, texts: Sequence[str]) -> tuple[list[list[str]], list[np.ndarray]]:
        return self.model.predict(split_words(texts), self.count)

    def read(self, outputs: tuple[Any, Any]) -> dict[str, tuple[list[str], list[float]]]:
        labels, chances = outputs
        answers = [row[0].removeprefix(LABEL) for row in labels]
        return {self.question: (answers, [float(row[0]) for row in chances])}


class Peers:
    """The peers of one row of the benchmark. Each `use_` method replaces them, and returns their settings."""

    def __init__(self) -> None:
        self._peers: dict[str, Classifier | FastText] = {}

    def use_runtimes(self, path: str, work: str) -> dict[str, str]:
        """Finds, on training rows, each runtime's fastest settings for `rows` or for `singles`."""
        folder = Path(path)
        sample = json.loads((folder / "train.json").read_text())["texts"][:2000]
        measure = partial(_time_token if work == "rows" else _time_single, sample)
        self._peers = {}
        for peer in (ONNX, OPENVINO):
            way = partial(Classifier, Texts(folder.parent), read_heads(peer, folder))
            best = min((way(encode, name) for name, encode in list_encoders(peer, folder)), key=measure)
            if work == "rows":
                sized = (
                    replace(best, batch_tokens=size, setting=f"{best.setting}, batches of {size} tokens")
                    for size in BATCH_TOKENS
                )
                best = min(sized, key=measure)
            self._peers[peer] = best
        return {name: peer.setting for name, peer in self._peers.items()}

    def use_fasttext(self, path: str) -> dict[str, str]:
        """The first is the most accurate on held-out training rows, and gives only its top probability."""
        self._peers = {}
        for name, question, setting in json.loads(Path(path, "fasttext.json").read_text()):
            model = fasttext.load_model(f"{path}/{name}.bin")
            self._peers[f"fastText on {name}"] = FastText(model, question, setting, 1)
            self._peers[f"fastText on {name}, every probability"] = FastText(model, question, "", -1)
        return {name: peer.setting for name, peer in self._peers.items()}

    def rows(self, texts: list[str]) -> dict[str, Any]:
        """Returns each peer's seconds for all the texts at once, and what it answered."""
        results = {}
        for name, peer in self._peers.items():
            started = time.perf_counter()
            outputs = peer(texts)
            results[name] = [time.perf_counter() - started, peer.read(outputs)]
        return results

    def singles(self, texts: list[str]) -> dict[str, list[float]]:
        return {name: [timed(peer, [text]) for text in texts] for name, peer in self._peers.items()}


def main() -> None:
    peers = Peers()
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(peers, method)(*arguments)), flush=True)


if __name__ == "__main__":
    main()
