"""Exports and fits what `runtime_peers.py` times, on the training rows in FOLDER/train.json.

It runs in the peers' environment. What all data sets share goes beside FOLDER, and nothing is made twice.
"""

import argparse
import json
import os
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import fasttext
import nncf
import numpy as np
import onnx
import openvino
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from transformers import AutoModel, AutoTokenizer

from baselines import ENCODER, FOLDS
from runtime_peers import (
    BATCH_TOKENS,
    INPUTS,
    LABEL,
    ONNX,
    OPENVINO,
    FastText,
    Texts,
    load_onnx,
    load_openvino,
    split_words,
)

STRENGTHS = (1, 3, 10, 30, 100)
CALIBRATION_BATCHES = 64
THREADS = torch.get_num_threads()
FASTTEXT = {"dim": 64, "lr": 0.7, "bucket": 500_000, "thread": 1, "verbose": 0}
SUBWORDS = {"words": {}, "characters": {"minn": 3, "maxn": 5}}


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


def export(work: Path) -> None:
    """Writes the encoder in fp32, and for ONNX Runtime with fused operators and dynamic quantisation."""
    AutoTokenizer.from_pretrained(ENCODER).backend_tokenizer.save(str(work / "tokenizer.json"))
    stock = TokenStates(ENCODER).eval()
    (sample,), _ = Texts(work).batches(["A text.", "A longer text."], BATCH_TOKENS[0])
    torch.onnx.export(
        stock,
        tuple(torch.from_numpy(sample[name]) for name in INPUTS),
        work / "model.onnx",
        input_names=list(INPUTS),
        output_names=["states"],
        dynamic_axes={name: {0: "rows", 1: "tokens"} for name in (*INPUTS, "states")},
        opset_version=17,
        dynamo=False,
    )
    config = stock.model.config
    fused = optimize_model(str(work / "model.onnx"), "bert", config.num_attention_heads, config.hidden_size)
    assert fused.get_fused_operator_statistics()["Attention"] == config.num_hidden_layers
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(fused.model, work / "int8.onnx", per_channel=True, extra_options=options)


def quantise_openvino(folder: Path, texts: list[str]) -> None:
    """Static quantisation by NNCF, calibrated on texts of every length."""
    batches, _ = Texts(folder.parent).batches(texts, min(BATCH_TOKENS))
    samples = nncf.Dataset(batches[:: -(-len(batches) // CALIBRATION_BATCHES)])
    model = openvino.Core().read_model(folder.parent / "model.onnx")
    model = nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(model, folder / "int8.xml", compress_to_fp16=False)


def fit_heads(folder: Path, texts: list[str], labels: dict[str, list[str]]) -> None:
    """Each runtime's regressions learn from its own vectors, so that its rounding costs it least."""
    encoders = {
        ONNX: load_onnx(folder.parent / "int8.onnx", THREADS, THREADS),
        OPENVINO: load_openvino(folder / "int8.xml", THREADS, "f32", THREADS),
    }
    heads: dict[str, dict[str, Any]] = {peer: {} for peer in encoders}
    strengths = {}
    for peer, encode in encoders.items():
        vectors = Texts(folder.parent).vectors(encode, texts, BATCH_TOKENS[0])
        for question, answers in labels.items():
            if question not in strengths:
                search = LogisticRegressionCV(Cs=STRENGTHS, cv=FOLDS, max_iter=1000, scoring="accuracy")
                strengths[question] = float(np.ravel(search.fit(vectors, answers).C_)[0])
            fit = LogisticRegression(C=strengths[question], max_iter=1000).fit(vectors, answers)
            heads[peer][question] = [part.tolist() for part in (fit.classes_, fit.coef_.T, fit.intercept_)]
    (folder / "heads.json").write_text(json.dumps(heads))


def _train_fasttext(texts: list[str], answers: list[str], settings: dict[str, int]) -> Any:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        for answer, text in zip(answers, split_words(texts), strict=True):
            print(LABEL + answer, text, file=file)
        file.flush()
        return fasttext.train_supervised(file.name, **FASTTEXT, **settings)


def fit_fasttext(folder: Path, texts: list[str], labels: dict[str, list[str]]) -> None:
    """Keeps the best model with character n-grams and the best without, judged on a fifth of the rows."""
    ((question, answers),) = labels.items()
    held = len(texts) // 5

    def judge(settings: dict[str, int]) -> float:
        peer = FastText(_train_fasttext(texts[held:], answers[held:], settings), question, "", 1)
        return float(np.mean(np.array(peer.read(peer(texts[:held]))[question][0]) == answers[:held]))

    kept = []
    for name, subwords in SUBWORDS.items():
        grid = [{"epoch": epochs, "wordNgrams": n, **subwords} for epochs, n in product((25, 75), (1, 2))]
        accuracy, settings = max(zip(map(judge, grid), grid, strict=True), key=lambda pair: pair[0])
        _train_fasttext(texts, answers, settings).save_model(f"{folder}/{name}.bin")
        kept.append((accuracy, name, question, ", ".join(f"{key} {settings[key]}" for key in settings)))
    (folder / "fasttext.json").write_text(json.dumps([row[1:] for row in sorted(kept, reverse=True)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("made", choices=["heads.json", "fasttext.json"])
    arguments = parser.parse_args()
    folder = arguments.folder
    rows = json.loads((folder / "train.json").read_text())
    if arguments.made == "fasttext.json":
        fit_fasttext(folder, **rows)
        return
    if not (folder.parent / "int8.onnx").exists():
        export(folder.parent)
    if not (folder / "int8.xml").exists():
        quantise_openvino(folder, rows["texts"])
    fit_heads(folder, **rows)


if __name__ == "__main__":
    main()
