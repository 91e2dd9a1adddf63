"""Predictions with chosen logits, and checkpoints with random weights, for tests that need no training."""

import json

import torch

from branchwise.artifacts import weights
from branchwise.contract.records import Record
from branchwise.formats.manifest import Calibration, Manifest
from branchwise.lifecycle.records import load_records
from branchwise.loading.resolve import fetch_model
from branchwise.quality.predictions import make_predictions
from branchwise.storage.location import Location
from tiny import random_encoder, random_model
from toy_task import QUESTIONS


def predicted(kind, logits, gold, state="a state", target=None, **extras):
    count = len(logits)
    question = {
        "choice": {"criteria": {f"option {n}": None for n in range(count)}, "label": f"option {gold}"},
        "score": {"criteria": [f"level {n}" for n in range(count)], "label": int(gold)},
        "noul": {"instructions": "Is it?", "label": bool(gold)},
    }[kind]
    record = Record.model_validate(
        {"state": state, "questions": {kind: {"type": kind, **question}}, **extras}
    )
    if target is not None:
        record.questions[kind].target = dict(
            zip(record.questions[kind].outcomes, target.tolist(), strict=True)
        )
    (prediction,) = make_predictions("a file", record, [torch.as_tensor(logits).numpy()])
    return prediction


def save_checkpoint(folder, backbone, name="tiny", seed=0, temperature=1.0, trained_on=()):
    model = random_model(backbone)
    torch.manual_seed(seed)
    for parameter in model.head.learned().values():
        parameter.data.normal_(std=0.5)
    calibration = temperature and Calibration(temperature=temperature, questions=100)
    hashes = [Record.model_validate(record).state_hash() for record in trained_on]
    weights.save(
        model,
        Manifest(name=name, spec=model.spec, weights="adapter", calibration=calibration),
        hashes,
        folder,
    )
    return folder


def save_encoder_checkpoint(folder, backbone, layout, name="tiny"):
    model = random_encoder(backbone, layout, questions=QUESTIONS)
    calibration = Calibration(temperature=1.5, questions=100)
    weights.save(
        model, Manifest(name=name, spec=model.spec, weights="adapter", calibration=calibration), [], folder
    )
    return folder


def write_records(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def evaluated(model, data, folder=None, letter_questions=0):
    records = load_records(data, "test")
    from branchwise.lifecycle import evaluate, predictor  # a bare host lacks SciPy

    return evaluate.evaluate(
        fetch_model(model),
        records,
        predictor.LocalPredictor(),
        folder and Location.at(folder),
        letter_questions=letter_questions,
    ).dump()
