"""Predictions with chosen logits, and checkpoints with random weights, for tests that need no training."""

import json

import torch

from branchwise import assessment
from branchwise.contract.records import Record
from branchwise.evaluation.prediction import predictions_of
from branchwise.locate import locate
from branchwise.model import checkpoint
from branchwise.model.manifest import Calibration, Manifest
from branchwise.promotion import evaluating
from branchwise.storage import Place
from tiny import random_model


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
    (prediction,) = predictions_of("a file", record, [torch.as_tensor(logits)])
    return prediction


def save_checkpoint(folder, backbone, name="tiny", seed=0, temperature=1.0, trained_on=()):
    model = random_model(backbone)
    torch.manual_seed(seed)
    for parameter in model.head.learned().values():
        parameter.data.normal_(std=0.5)
    calibration = temperature and Calibration(temperature=temperature, questions=100)
    hashes = [Record.model_validate(record).state_hash() for record in trained_on]
    checkpoint.save(
        model,
        Manifest(name=name, spec=model.spec, weights="adapter", calibration=calibration),
        hashes,
        folder,
    )
    return folder


def write_records(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def evaluated(model, data, folder=None, letter_questions=0):
    records = assessment.load_records(data, "test")
    return evaluating.evaluate(
        locate(model),
        records,
        assessment.Assessor(),
        folder and Place.at(folder),
        letter_questions=letter_questions,
    )
