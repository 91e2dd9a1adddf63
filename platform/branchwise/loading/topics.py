"""The vectors by which the guard judges a state's topic: a model's own, or a bundled sentence encoder's."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file, save_file

from branchwise.artifacts import backbones
from branchwise.artifacts.checkpoint import TOPIC_ENCODER, Checkpoint
from branchwise.contract.json import walk_texts
from branchwise.contract.records import Record
from branchwise.contract.requests import Request
from branchwise.decision.guard import Guard
from branchwise.errors import InputError
from branchwise.formats.manifest import TopicProfile
from branchwise.model.compute import Compute
from branchwise.model.engine import EncodeStates, Engine
from branchwise.model.family import get_family, get_traits
from branchwise.model.spec import EngineSettings, ModelSpec
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.quality import topics
from branchwise.quality.predictions import Prediction, one_for_each_state
from branchwise.storage import checksums

# The bundled encoder judges a state by its opening, so that a huge one does not hold up a pass.
OPENING_CHARACTERS = 2000
_BUNDLED = (".json", ".txt", ".model", ".safetensors")
MAX_RECORDS = 10_000
MAX_CHARACTERS = 1_500_000
ANY_QUESTION = Request.model_validate(
    {"state": "", "questions": {"q": {"type": "noul", "instructions": "?"}}}
)


def state_encoder(engine: Engine) -> EncodeStates:
    """Returns a function from states to unit vectors. The engine must be of an `apart` encoder."""

    render = engine.renderer.bind_many(ANY_QUESTION.questions)

    def encode(states: Sequence[Any]) -> np.ndarray:
        vectors = engine.logits(render(states)).vectors
        return np.empty(0) if vectors is None else vectors

    return encode


def _describe_encoder(name: str, is_bundled: bool = False) -> tuple[ModelSpec, SafeTokenizer]:
    spec, tokenizer = backbones.describe_backbone(
        name, layout="apart" if is_bundled else None, is_bundled=is_bundled
    )
    if not get_traits(spec).embeds_states:
        raise InputError(f"{name} is not a sentence encoder.")
    return spec, tokenizer


def frozen_encoder(backbone: str, is_bundled: bool = False) -> EncodeStates:
    """Loads an untrained sentence encoder, which reads the opening of each state's texts."""
    spec, tokenizer = _describe_encoder(backbone, is_bundled)
    network = backbones.load_network(spec, tokenizer, Compute.for_inference())
    network.detach_from_files()
    encode = state_encoder(get_family(spec).engine(network, EngineSettings(cache_mb=8)))
    return lambda states: encode([" ".join(walk_texts(state))[:OPENING_CHARACTERS] for state in states])


def bundled_encoder(checkpoint: Checkpoint) -> EncodeStates:
    folder = checkpoint.folder / TOPIC_ENCODER
    if not folder.is_dir():
        raise checkpoint.damaged(f"{TOPIC_ENCODER} is missing")
    return frozen_encoder(str(folder), is_bundled=True)


def bundle_encoder(name: str, checkpoint: Path) -> None:
    """Copies a sentence encoder into a checkpoint, at half its size, so that serving needs nothing more."""
    spec, _ = _describe_encoder(name)
    source = backbones.whole_folder(spec.backbone)
    files = [path for path in source.iterdir() if path.suffix in _BUNDLED and path.name != checksums.FILE]
    files += [source / name for name in get_family(spec).extra_files if (source / name).is_file()]
    for path in files:
        copy = checkpoint / TOPIC_ENCODER / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            weights = load_file(path).items()
            halved = {key: value.half() if value.is_floating_point() else value for key, value in weights}
            save_file(halved, copy, {"format": "pt"})
        else:
            shutil.copyfile(path, copy)
    Checkpoint(checkpoint).match_modes()


def _encode_known(encode: EncodeStates, records: Iterable[Record], target: TopicProfile) -> topics.States:
    """Returns the first states that are in scope, as far as the budget."""
    states: list[Any] = []
    labels: list[int] = []
    distinct: set[int] = set()
    characters = 0
    for record in records:
        # Only labels that may be topics repay the time that more states take.
        budget = MAX_RECORDS if len(distinct) >= topics.MIN_TOPICS else topics.MAX_CLUSTERED
        if len(states) >= budget or characters >= MAX_CHARACTERS:
            break
        if not topics.is_out_of_scope(record, target.out_of_scope):
            prefixes = record.prefixes()
            states.append(prefixes[len(states) % len(prefixes)])
            labels.append(topics.hash_label(record))
            distinct.add(labels[-1])
            characters += sum(map(len, walk_texts(states[-1])))
    return topics.States(encode(states), np.array(labels))


def learn_topics(
    guard: Guard,
    trained: Iterable[Record],
    predictions: Iterable[Prediction],
    load_encoder: Callable[[], EncodeStates],
    is_partial: bool = False,
) -> Guard:
    """Returns the guard with a limit for the predictions' states. With none yet, it learns the topics too.

    Predictions that ask only some of the model's questions cannot make it stricter with the others' states.
    """
    target = guard.profile.topics
    assert target
    unseen = [
        each
        for each in one_for_each_state(predictions)
        if not (each.is_cross_validated or topics.is_out_of_scope(each.record, target.out_of_scope))
    ]
    vectors = np.array([each.vector for each in unseen])
    if target.limit is None and (records := list(trained)):
        return topics.fit(guard, _encode_known(load_encoder(), records, target), vectors)
    labels = np.array([topics.hash_label(each.record) for each in unseen])
    return topics.widen(guard, topics.States(vectors, labels), is_partial) if unseen else guard
