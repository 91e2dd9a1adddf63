"""The guard's `off_topic` warning."""

import numpy as np
import pytest

from answers import evaluated, save_checkpoint, write_records
from branchwise import Decider, InputError
from branchwise.artifacts.checkpoint import TOPICS, Checkpoint
from branchwise.contract.records import Record
from branchwise.decision.guard import Guard
from branchwise.formats.manifest import Manifest, TopicProfile
from branchwise.lifecycle.calibrate import calibrate
from branchwise.lifecycle.revisions import write_revision
from branchwise.loading.guard import load_guard, save_guard
from branchwise.loading.topics import bundle_encoder
from branchwise.quality import topics
from branchwise.quality.topics import States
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


def near(rng, centres, count, spread=0.5):
    labels = rng.integers(len(centres), size=count)
    vectors = centres[labels] + spread * rng.standard_normal((count, centres.shape[1]))
    return States((vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32), labels + 1)


def unlabelled(states):
    return States(states.vectors_NE, 0 * states.labels_N)


def flagged(guard, states):
    return len(guard.check(["a box"] * len(states), states.vectors_NE)) / len(states)


@pytest.mark.parametrize(("seed", "share", "num_topics"), [(0, 0.02, 9), (1, 0.02, 12), (2, 0.1, 12)])
def test_it_flags_the_share_that_was_asked_for_and_nearly_all_of_a_new_topic(seed, share, num_topics):
    rng = np.random.default_rng(seed)
    known, other = rng.standard_normal((2, num_topics, 32))
    held_out = near(rng, known, 1000)
    guard = topics.fit(blank_guard(share), near(rng, known, 400), held_out.vectors_NE)
    assert (guard.projection is not None) == (num_topics >= topics.MIN_TOPICS)
    assert share - 0.005 < flagged(guard, held_out) <= share
    assert flagged(guard, near(rng, known, 2000)) == pytest.approx(share, rel=0.6)
    assert flagged(guard, near(rng, other, 200)) > 0.95

    wider = topics.widen(guard, near(rng, other, 400))
    assert flagged(wider, near(rng, other, 400)) < 2.5 * share > flagged(wider, near(rng, known, 400))


@pytest.fixture(scope="module")
def crowded():
    """Topics that differ in a few directions, amid noise in all. A quarter of them is never trained on."""
    rng = np.random.default_rng(0)
    centres = np.pad(1.7 * rng.standard_normal((40, 8)), ((0, 0), (0, 248))) + 0.3
    trained, known, new = (
        near(rng, *part) for part in ((centres[:30], 3000), (centres[:30], 2000), (centres[30:], 500))
    )
    return topics.fit(blank_guard(), trained, np.empty(0)), trained, known, new


def test_labels_help_it_to_catch_near_topics_and_it_needs_no_held_out_states(crowded):
    guard, trained, known, new = crowded
    blind = topics.fit(blank_guard(), unlabelled(trained), np.empty(0))
    assert 0.005 < flagged(guard, known) < 0.035
    assert flagged(guard, new) > flagged(blind, new) + 0.1
    assert flagged(guard, near(np.random.default_rng(1), np.zeros((1, 256)), 200)) == 1


def test_a_states_warning_is_the_same_alone_in_a_batch_and_once_stored(crowded, tmp_path):
    guard, _, known, new = crowded
    vectors = np.concatenate([known.vectors_NE[:200], new.vectors_NE[:100]])
    together = guard.check(["a box"] * 300, vectors)
    assert (
        list(together)
        == np.flatnonzero(guard.likeness.measure(vectors) < guard.profile.topics.limit).tolist()
    )
    save_guard(guard, tmp_path)
    stored = load_guard(guard.profile, Checkpoint(tmp_path))
    assert [stored.check(["a box"], one[None]).get(0) for one in vectors] == list(
        map(together.get, range(300))
    )


@pytest.mark.parametrize("num_topics", [3, 20])
def test_no_prototype_is_one_states_vector(num_topics):
    rng = np.random.default_rng(0)
    trained = near(rng, rng.standard_normal((num_topics, 32)), 300)
    trained.vectors_NE[:5] = np.eye(5, 32)  # far from all the others
    trained.labels_N[:2] = 100, 101
    guard = topics.fit(blank_guard(), trained, np.empty(0))
    assert guard.likeness.measure_cosines(trained.vectors_NE).max() < 0.99


def test_labels_that_are_not_topics_give_no_projection():
    rng = np.random.default_rng(0)
    states = near(rng, rng.standard_normal((20, 32)), 300)
    assert topics.find_projection(States(states.vectors_NE, rng.permutation(states.labels_N))) is None


@pytest.mark.parametrize("count", [5, 30, 600])
def test_where_every_state_has_one_vector_rounding_flags_none(count):
    rng = np.random.default_rng(0)
    same = np.ones((20, 32))
    for spread in (0, 0.003):
        guard = topics.fit(blank_guard(), near(rng, same, count, spread), np.empty(0))
        assert flagged(guard, near(rng, same, 200, 0.1)) == 0
        assert flagged(guard, near(rng, -same, 10)) == 1


def test_states_of_only_some_questions_never_make_it_stricter(crowded):
    guard, _, known, _ = crowded
    typical = known[np.argsort(guard.likeness.measure(known.vectors_NE))[-500:]]
    assert flagged(topics.widen(guard, typical), known) > 0.5
    assert flagged(topics.widen(guard, typical, never_tightens=True), known) == flagged(guard, known)


def test_training_again_on_the_same_topics_adds_few_prototypes(crowded):
    guard, _, known, new = crowded
    again = topics.fit(guard, known, np.empty(0))
    assert len(again.prototypes) < 1.25 * len(guard.prototypes)
    child = topics.fit(guard, States(new.vectors_NE, new.labels_N + 30), known.vectors_NE[:1000])
    assert flagged(child, known[1000:]) < 0.04 > flagged(child, new)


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
