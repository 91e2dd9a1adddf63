"""The guard's `off_topic` warning."""

import numpy as np
import pytest

from answers import evaluated, save_checkpoint, write_records
from branchwise import Decider, InputError
from branchwise.artifacts.checkpoint import TOPICS
from branchwise.contract.records import Record
from branchwise.decision.guard import Guard
from branchwise.formats.manifest import Manifest, TopicProfile
from branchwise.lifecycle.calibrate import calibrate
from branchwise.lifecycle.revisions import write_revision
from branchwise.loading.topics import bundle_encoder
from branchwise.quality import topics
from branchwise.storage.home import link_tree
from toy_task import QUESTIONS, boxes

MENU = QUESTIONS["colour"] | {"criteria": dict.fromkeys(["red", "green", "blue", "oos"])}
STRAY = ["which which which what is is", "what what is which what", "is is which is what which"]


def records(labels):
    return [
        {"state": state, "questions": {"colour": MENU | {"label": label}}} for state, label in labels.items()
    ]


def blank_guard(share=0.02, **keys):
    guard = Guard.fit(map(Record.model_validate, records(boxes(20))), [])
    guard.profile.topics = TopicProfile(share=share, **{"has_encoder": False} | keys)
    guard.profile.silenced = ["script", "novelty", "length"]
    return guard


def near(rng, centres, count):
    vectors = centres[rng.integers(len(centres), size=count)] + 0.5 * rng.standard_normal((count, 32))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def flagged(guard, vectors):
    return len(guard.check(["a box"] * len(vectors), np.array(vectors))) / len(vectors)


@pytest.mark.parametrize(("seed", "share"), [(0, 0.02), (1, 0.02), (2, 0.1)])
def test_it_flags_the_share_that_was_asked_for_and_nearly_all_of_a_new_topic(seed, share):
    rng = np.random.default_rng(seed)
    known, other = rng.standard_normal((2, 10, 32))
    held_out = near(rng, known, 1000)
    guard = topics.fit(blank_guard(share), near(rng, known, 400), held_out)
    assert share - 0.005 < flagged(guard, held_out) <= share
    assert flagged(guard, near(rng, known, 2000)) == pytest.approx(share, rel=0.6)
    assert flagged(guard, near(rng, other, 200)) > 0.95
    assert len(guard.prototypes) == 100

    wider = topics.widen(guard, near(rng, other, 400))
    assert flagged(wider, near(rng, other, 400)) < 2.5 * share > flagged(wider, near(rng, known, 400))


@pytest.fixture(scope="module")
def causal(backbone, backbone_of, tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("topics") / "model", backbone)
    bundle_encoder(str(backbone_of("bert")), folder)
    guard = blank_guard(has_encoder=True, out_of_scope=["oos"])
    write_revision(folder, Manifest.read(folder).model_copy(update={"profile": guard.profile}), guard)
    calibrate(
        str(folder), write_records(folder.parent / "held-out.jsonl", records(boxes(400) | {STRAY[0]: "oos"}))
    )
    return folder


def test_a_causal_model_reads_topics_with_the_encoder_in_its_checkpoint(causal):
    requests = [{"state": state, "questions": QUESTIONS} for state in (*STRAY, *boxes(100, seed=1))]
    are_flagged = ["x_warnings" in response for response in Decider.load(causal).decide_many(requests)]
    assert all(are_flagged[:3]) and sum(are_flagged[3:]) < 10


def test_the_report_gives_the_catch_rate_on_out_of_scope_rows(causal, tmp_path):
    data = write_records(tmp_path / "test.jsonl", records(boxes(50, seed=2) | dict.fromkeys(STRAY, "oos")))
    figures = evaluated(causal, data, tmp_path)["out_of_scope"]
    assert (figures["states"], figures["caught"]) == (3, 1) and figures["false_alarms"] < 0.1
    assert "Of 3 out-of-scope states, the guard flags 100.0%" in (tmp_path / "report.html").read_text()


def test_a_checkpoint_that_has_lost_its_prototypes_is_refused(causal, tmp_path):
    link_tree(causal, tmp_path)
    (tmp_path / TOPICS).unlink()
    with pytest.raises(InputError, match=f"damaged .{TOPICS}"):
        Decider.load(tmp_path)
