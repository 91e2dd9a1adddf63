"""The one fitting sequence, as `calibrate`, `models escalate` and `models optimize` each run it."""

from pathlib import Path

import numpy as np
import pytest

from answers import save_checkpoint, save_encoder_checkpoint, write_records
from branchwise import Decider
from branchwise.contract.promises import Promises
from branchwise.contract.records import Record
from branchwise.decision.guard import Guard
from branchwise.formats.manifest import Manifest, TopicProfile
from branchwise.lifecycle import fit
from branchwise.lifecycle.calibrate import calibrate
from branchwise.lifecycle.costs import set_costs
from branchwise.lifecycle.escalate import set_escalation
from branchwise.lifecycle.revisions import write_revision
from branchwise.loading.resolve import fetch_model
from branchwise.loading.topics import bundle_encoder
from branchwise.model.compute import has_int8
from branchwise_pipelines.optimize import search, trials
from toy_task import QUESTIONS, boxes

pytestmark = pytest.mark.skipif(not has_int8(), reason="int8 needs AVX2")

LABELS = {"colour": "red", "size": 0, "round": True}
ASKED = {name: question | {"label": LABELS[name]} for name, question in QUESTIONS.items()}
RECORDS = [{"state": state, "questions": ASKED} for state in boxes(120)]


@pytest.fixture(autouse=True)
def smaller_is_faster(monkeypatch):
    def records_a_second(engine, records):
        return (3 if engine.compute.is_int8 else 1) / (engine.renderer.spec.layers or 2)

    monkeypatch.setattr(trials, "records_a_second", records_a_second)
    monkeypatch.setattr(search, "suited_precisions", lambda: ["fp32", "int8"])


@pytest.fixture
def data(tmp_path):
    return write_records(tmp_path / "held-out.jsonl", RECORDS)


def with_topics_to_learn(folder, has_encoder):
    """As `branchwise train` leaves a checkpoint."""
    guard = Guard.fit(map(Record.model_validate, RECORDS), [])
    guard.profile.topics = TopicProfile(share=0.1, has_encoder=has_encoder)
    write_revision(folder, Manifest.read(folder).model_copy(update={"profile": guard.profile}), guard)
    return str(folder)


@pytest.fixture
def encoder(backbone_of, tmp_path):
    return with_topics_to_learn(
        save_encoder_checkpoint(tmp_path / "small", backbone_of("bert"), "apart"), False
    )


def optimized(model, data, layers):
    return fetch_model(search.optimize(model, data, 100, [layers], 0).model)


def share_off_topic(model):
    responses = Decider.load(model.uri).decide_many([each | {"questions": QUESTIONS} for each in RECORDS])
    return np.mean(["off_topic" in str(response.get("x_warnings")) for response in responses])


def test_every_command_stores_what_a_new_step_fits(encoder, data, backbone, tmp_path, monkeypatch):
    def count_fits(model, fit_data):
        assert len(fit_data.predictions) == len(RECORDS) * len(QUESTIONS)
        lineage = model.manifest.lineage
        return model.with_manifest(lineage=lineage.model_copy(update={"steps": lineage.steps + 1}))

    monkeypatch.setattr(fit, "STEPS", (*fit.STEPS, count_fits))
    calibrate(encoder, data)
    calibrated = fetch_model(encoder).manifest
    set_escalation(encoder, data, str(save_checkpoint(tmp_path / "larger", backbone)), 0.5, None, False)
    paired = fetch_model(encoder).manifest
    assert (paired.profile, paired.temperatures.temperature) == (
        calibrated.profile,
        calibrated.temperatures.temperature,
    )
    faster = optimized(encoder, data, 1).manifest
    assert [manifest.lineage.steps for manifest in (calibrated, paired, faster)] == [1, 2, 3]
    assert 0 < faster.escalation.below != paired.escalation.below


def test_a_promise_is_proven_again_on_rows_that_did_not_choose_the_depth(encoder, data):
    set_costs(encoder, data, None, promises=Promises(min_recall={"round": {"true": 0.8}}))
    ((_, before),) = fetch_model(encoder).manifest.promises
    faster = optimized(encoder, data, 1)
    ((_, after),) = faster.manifest.promises
    assert after.status == "proven" and after.threshold != before.threshold
    assert (
        after.cases + faster.manifest.calibration.questions / len(QUESTIONS) == before.cases == len(RECORDS)
    )


def test_topics_outlive_a_new_precision_and_are_learned_anew_with_fewer_layers(encoder, data):
    calibrate(encoder, data)
    known = fetch_model(encoder).guard.prototypes
    assert np.array_equal(optimized(encoder, data, 2).guard.prototypes, known)
    shorter = optimized(encoder, data, 1)
    assert not set(map(bytes, known)) & set(map(bytes, shorter.guard.prototypes))
    assert 0 < share_off_topic(shorter) <= 0.1
    assert np.array_equal(fetch_model(encoder).guard.prototypes, known)


def test_optimize_learns_the_topics_of_a_causal_model_that_was_never_calibrated(
    backbone, backbone_of, data, tmp_path
):
    folder = save_checkpoint(tmp_path / "causal", backbone, temperature=None)
    bundle_encoder(str(backbone_of("bert")), folder)
    assert 0 < share_off_topic(optimized(with_topics_to_learn(folder, True), data, 2)) <= 0.1


def test_states_that_the_model_reads_otherwise_than_they_are_written_are_fitted_on(encoder, tmp_path):
    manifest = fetch_model(encoder).manifest
    manifest.spec.redact = {"COLOUR": "red"}
    write_revision(Path(encoder), manifest)
    records = [record | {"state": {"text": record["state"]}} for record in RECORDS]
    faster = optimized(encoder, write_records(tmp_path / "objects.jsonl", records), 2)
    assert faster.manifest.calibration.questions == len(RECORDS) * len(QUESTIONS)
