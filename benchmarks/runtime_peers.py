"""ONNX Runtime and OpenVINO in int8: a frozen encoder under a regression, from text to probabilities.

It runs in their own environment. It first prints each one's accuracy and best settings. Then, for each line
of input, `rows` or `single`, it prints the seconds that each takes.
"""

import argparse
import csv
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import nncf
import numpy as np
import onnx
import onnxruntime
import openvino
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from sklearn.linear_model import LogisticRegressionCV
from transformers import AutoModel, AutoTokenizer

CORES = len(os.sched_getaffinity(0))
BATCH_SIZES = (8, 16, 32, 64)
SINGLES = 300
INPUTS = ("input_ids", "attention_mask")

Inputs = dict[str, np.ndarray]
Encode = Callable[[Sequence[Inputs]], list[np.ndarray]]
"""Returns each batch's token states."""


def _attend(attention: Any, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    def heads(rows: torch.Tensor) -> torch.Tensor:
        shape = (*rows.shape[:-1], attention.num_attention_heads, attention.attention_head_size)
        return rows.view(shape).permute(0, 2, 1, 3)

    queries, keys, values = (
        heads(each(states)) for each in (attention.query, attention.key, attention.value)
    )
    scores = queries @ keys.transpose(-1, -2) / attention.attention_head_size**0.5 + mask
    mixed = (scores.softmax(-1) @ values).permute(0, 2, 1, 3).contiguous()
    return mixed.view((*mixed.shape[:-2], attention.all_head_size))


class TokenStates(torch.nn.Module):
    def __init__(self, backbone: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(backbone, attn_implementation="eager")

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        """Spelled out, since ONNX Runtime fuses attention only in this form."""
        mask = (1.0 - attention_mask.unsqueeze(1).unsqueeze(2).to(torch.float32)) * -10000.0
        states = self.model.embeddings(input_ids=input_ids, token_type_ids=torch.zeros_like(input_ids))
        for layer in self.model.encoder.layer:
            states = layer.attention.output(_attend(layer.attention.self, states, mask), states)
            states = layer.output(layer.intermediate(states), states)
        return states

    @torch.inference_mode()
    def encode(self, batches: Sequence[Inputs]) -> list[np.ndarray]:
        return [self(*(torch.from_numpy(batch[name]) for name in INPUTS)).numpy() for batch in batches]


class Texts:
    """Tokenises texts, batches them by length, and pools what an encoder makes of them."""

    def __init__(self, backbone: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(backbone).backend_tokenizer
        self._tokenizer.no_padding()

    def batches(self, texts: Sequence[str], size: int) -> tuple[list[Inputs], np.ndarray]:
        tokens = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        order = np.argsort(list(map(len, tokens)))
        batches = []
        for start in range(0, len(order), size):
            rows = [tokens[place] for place in order[start : start + size]]
            ids = np.array([row + [0] * (len(rows[-1]) - len(row)) for row in rows])
            batches.append(dict(zip(INPUTS, (ids, (ids > 0).astype(np.int64)), strict=True)))
        return batches, order

    def vectors(self, encode: Encode, texts: Sequence[str], size: int) -> np.ndarray:
        batches, order = self.batches(texts, size)
        masks = (batch["attention_mask"][:, None].astype(np.float32) for batch in batches)
        sums = np.concatenate(
            [(mask @ rows)[:, 0] for mask, rows in zip(masks, encode(batches), strict=True)]
        )
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True))[np.argsort(order)]


def onnx_runtime(exported: Path, config: Any) -> Iterator[tuple[str, Encode]]:
    """Its fused transformer operators with dynamic quantisation, on one stream or on one for each core."""
    fused, quantised = exported.with_name("fused.onnx"), exported.with_name("int8.onnx")
    optimised = optimize_model(str(exported), "bert", config.num_attention_heads, config.hidden_size)
    assert optimised.get_fused_operator_statistics()["Attention"] == config.num_hidden_layers
    optimised.save_model_to_file(str(fused))
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(fused, quantised, per_channel=True, extra_options=options)
    for streams in {1, CORES}:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = CORES // streams
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(quantised, settings)
        pool = ThreadPoolExecutor(streams)

        def encode(batches: Sequence[Inputs], session: Any = session, pool: Any = pool) -> list[np.ndarray]:
            each = pool.map if len(batches) > 1 else map
            return list(each(lambda batch: session.run(None, batch)[0], batches))

        yield f"{streams} streams", encode


def open_vino(exported: Path, samples: list[Inputs]) -> Iterator[tuple[str, Encode]]:
    """Static quantisation by NNCF, on one stream or on one for each core."""
    core = openvino.Core()
    model = nncf.quantize(
        core.read_model(exported), nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER
    )
    for streams, rest in product({1, CORES}, ("f32", "bf16")):
        settings = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": CORES, "INFERENCE_PRECISION_HINT": rest}
        compiled = core.compile_model(model, "CPU", settings | {"ENABLE_HYPER_THREADING": True})
        queue, request = openvino.AsyncInferQueue(compiled, 2 * streams), compiled.create_infer_request()

        def encode(batches: Sequence[Inputs], queue: Any = queue, request: Any = request) -> list[np.ndarray]:
            if len(batches) == 1:
                return [request.infer(batches[0], share_inputs=True)[0]]
            states = {}
            queue.set_callback(
                lambda done, place: states.update({place: done.get_output_tensor().data.copy()})
            )
            for place, batch in enumerate(batches):
                queue.start_async(batch, place)
            queue.wait_all()
            return [states[place] for place in range(len(batches))]

        yield f"{streams} streams, the rest in {rest}", encode


@dataclass(frozen=True)
class Classifier:
    """An encoder at one setting, and the regression."""

    setting: str
    encode: Encode
    batch_size: int
    texts: Texts
    regression: Any

    def probabilities(self, texts: Sequence[str]) -> np.ndarray:
        vectors = self.texts.vectors(self.encode, texts, self.batch_size)
        weights = np.exp(np.einsum("te,ke->tk", vectors, self.regression.coef_) + self.regression.intercept_)
        return weights / weights.sum(1, keepdims=True)

    def accuracy(self, texts: Sequence[str], labels: Sequence[str]) -> float:
        return float(
            np.mean(self.regression.classes_[self.probabilities(texts).argmax(1)] == np.array(labels))
        )

    def rows(self, texts: Sequence[str]) -> float:
        started = time.perf_counter()
        self.probabilities(texts)
        return time.perf_counter() - started

    def single(self, texts: Sequence[str]) -> float:
        return median(self.rows([text]) for text in texts[:: len(texts) // SINGLES])


def read(path: Path) -> tuple[list[str], list[str]]:
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["category"] for row in rows]


def tuned(backbone: str, folder: Path, scratch: Path) -> tuple[Classifier, dict[str, dict[str, Classifier]]]:
    """Returns the fp32 baseline, and each peer at its best settings for `rows` and for `single`."""
    train, labels = read(folder / "train.csv")
    texts, stock = Texts(backbone), TokenStates(backbone).eval()
    regression = LogisticRegressionCV(Cs=[1, 10, 100, 1000], cv=3, max_iter=1000, scoring="accuracy")
    regression.fit(texts.vectors(stock.encode, train, 64), labels)
    regression.coef_ = regression.coef_.astype(np.float32)

    samples, _ = texts.batches(train[::8], 4)
    exported = scratch / "model.onnx"
    torch.onnx.export(
        stock,
        tuple(torch.from_numpy(samples[-1][name]) for name in INPUTS),
        exported,
        input_names=list(INPUTS),
        output_names=["states"],
        dynamic_axes={name: {0: "rows", 1: "tokens"} for name in (*INPUTS, "states")},
        opset_version=17,
        dynamo=False,
    )
    peers = {
        "ONNX Runtime": onnx_runtime(exported, stock.model.config),
        "OpenVINO": open_vino(exported, samples),
    }
    best: dict[str, dict[str, Classifier]] = {"rows": {}, "single": {}}
    sample = train[::10]
    for peer, settings in peers.items():
        ways = [
            Classifier(name, encode, size, texts, regression)
            for name, encode in settings
            for size in BATCH_SIZES
        ]
        best["rows"][peer] = min(ways, key=lambda way: min(way.rows(sample) for _ in range(3)))
        best["single"][peer] = min(ways[:: len(BATCH_SIZES)], key=lambda way: way.single(sample))
    return Classifier("fp32", stock.encode, 64, texts, regression), best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbone")
    parser.add_argument("folder", type=Path, help="holds train.csv and test.csv")
    arguments = parser.parse_args()
    nncf.disable_logging()  # it writes to standard output
    test, labels = read(arguments.folder / "test.csv")
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        baseline, best = tuned(arguments.backbone, arguments.folder, Path(scratch))
    accuracies = {peer: way.accuracy(test, labels) for peer, way in best["rows"].items()}
    settings = {
        "rows": {peer: f"{way.setting}, batches of {way.batch_size}" for peer, way in best["rows"].items()},
        "single": {peer: way.setting for peer, way in best["single"].items()},
    }
    found = {"baseline": baseline.accuracy(test, labels), "accuracies": accuracies, "settings": settings}
    print(json.dumps(found), flush=True)
    for line in sys.stdin:
        work = json.loads(line)
        print(json.dumps({peer: getattr(way, work)(test) for peer, way in best[work].items()}), flush=True)


if __name__ == "__main__":
    main()
