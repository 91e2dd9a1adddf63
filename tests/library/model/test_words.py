"""Hashed features: what counts as one, and that a state's never depend on its batch."""

import random

import numpy as np
import pytest

from branchwise.model.words import FeatureGroup, hash_states

TEXT_GROUPS = [FeatureGroup.WORDS, FeatureGroup.RUNS, FeatureGroup.PRESENCE]


def find(text, group=FeatureGroup.WORDS):
    return set(hash_states([text], [{}], [group])[group].hashes.tolist())


@pytest.mark.parametrize("seed", range(5))
def test_a_states_features_do_not_depend_on_the_others_in_its_batch(seed):
    rng = random.Random(seed)
    texts = ["".join(rng.choices("ab é!\n中😀ж\0", k=rng.choice([0, 1, 2, 9, 80]))) for _ in range(30)]
    columns = [{f"key={rng.randrange(3)}": rng.random()} if rng.random() < 0.5 else {} for _ in texts]
    for group, together in hash_states(texts, columns, list(FeatureGroup)).items():
        for row, (text, own) in enumerate(zip(texts, columns, strict=True)):
            alone = hash_states([text], [own], [group])[group]
            assert np.array_equal(together.hashes[together.rows == row], alone.hashes)
            assert np.array_equal(together.values[together.rows == row], alone.values)


@pytest.mark.parametrize("group", TEXT_GROUPS)
def test_letter_case_spacing_and_unicode_forms_change_nothing(group):
    assert find("Café  STRASSE\n❤️", group) == find(" cafe\u0301 straße ❤", group)
    assert find("cafe strasse ❤", group) != find("café strasse ❤", group)


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("thanks😀😡", "😡"),
        ("我要退款", "退"),
        ("где мой заказ?", "заказ"),
        ("मेरा पैसा कहाँ", "पैसा"),
        ("a $5 fee", "$"),
    ],
)
def test_a_word_is_found_in_any_script(text, word):
    assert len(find(word)) == 1
    assert find(word) < find(text)


def test_no_amount_of_other_text_weakens_a_words_presence():
    text = " ".join(f"filler{number}" for number in range(30_000))
    found = hash_states([f"{text} lawsuit {text}"], [{}], TEXT_GROUPS)
    (lawsuit,) = find("lawsuit", FeatureGroup.PRESENCE)
    presence = found[FeatureGroup.PRESENCE]
    assert presence.values[presence.hashes == lawsuit].tolist() == [1]
    assert np.square(found[FeatureGroup.WORDS].values).sum() == pytest.approx(1, abs=1e-3)


def test_the_hashes_that_checkpoints_hold_never_change():
    found = hash_states(["Hi 你"], [{"sex=female": 1.0}], list(FeatureGroup))
    assert [features.hashes.tolist() for features in found.values()] == [
        [450778, 949346, 960974],
        [1170500, 1540535, 1653655, 1706111, 1711085, 1770968, 1943098],
        [2547930, 3046498, 3058126],
        [3667838],
    ]
