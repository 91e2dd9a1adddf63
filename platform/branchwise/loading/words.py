"""The words tier's arrays, as a file in a checkpoint. They are kept by hash, and hold no text."""

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from branchwise.artifacts.checkpoint import WORDS, Checkpoint
from branchwise.decision.words import Words
from branchwise.formats.manifest import Manifest
from branchwise.formats.versioned import StoredFormat
from branchwise.model.words import GROUP_BITS, NUM_FEATURES, WordWeights

WORDS_FORMAT = StoredFormat("the words tier")


def load_words(manifest: Manifest, checkpoint: Checkpoint) -> Words:
    assert manifest.words
    try:
        with safe_open(checkpoint.folder / WORDS, "numpy") as file:
            WORDS_FORMAT.readable_version((file.metadata() or {}).get("format_version"))
            hashes_F, weights_FR, biases_R, bits = map(
                file.get_tensor, ("hashes", "weights", "biases", "familiar")
            )
    except (SafetensorError, OSError) as error:
        raise checkpoint.damaged(f"{WORDS}: {error}") from None
    width = sum(question.outcomes for question in manifest.words.questions)
    fits = weights_FR.shape == (len(hashes_F), width) and biases_R.shape == (width,)
    if not (fits and ((hashes_F >= 0) & (hashes_F < NUM_FEATURES)).all()):
        raise checkpoint.damaged(f"{WORDS} does not fit its questions")
    return Words(
        manifest.words,
        WordWeights(hashes_F, weights_FR.astype(np.float32)),
        biases_R,
        np.unpackbits(bits, count=2**GROUP_BITS).view(bool),
        manifest.spec.columns,
    )


def dump_words(words: Words) -> bytes:
    arrays: dict[str, np.ndarray] = {
        "hashes": words.weights.hashes_F.astype(np.int32),
        "weights": words.weights.weights_FR.astype(np.float16),
        "biases": words.biases_R,
        "familiar": np.packbits(words.is_familiar),
    }
    return bytes(save(arrays, {"format_version": str(WORDS_FORMAT.version)}))
