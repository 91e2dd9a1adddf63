"""Chat models and others' decision checkpoints, each converted once into a checkpoint of our own.

From there on nothing tells them from a model that was trained here. No code of theirs runs.
"""

import hashlib
import json
import re
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath

from branchwise.artifacts import backbones, hub, pins, snapshots
from branchwise.artifacts.backbones import is_folder, pin
from branchwise.artifacts.checkpoint import Checkpoint
from branchwise.artifacts.published import chat, decision_json, kev, laya
from branchwise.artifacts.published.converted import Converted
from branchwise.artifacts.published.repository import Repository
from branchwise.artifacts.ref import ChatRef, FolderRef, HubRef, RegisteredRef, parse_ref
from branchwise.errors import InputError, error_prefix
from branchwise.model.spec import Backbone
from branchwise.storage.home import downloaded
from branchwise.storage.location import Location

# Raised whenever the same files would be converted otherwise, so that no earlier result is reused.
_CONVERSION_RULES = 2

# By the file that tells the format.
_CONVERTERS: dict[str, Callable[[Repository], Converted]] = {
    kev.ANY2JEV: kev.convert_any2jev,
    kev.KEV: kev.convert_kev,
    laya.SETTINGS: laya.convert,
    decision_json.SETTINGS: decision_json.convert,
}
_SAVE_AGAIN = (
    "Load it with transformers' AutoModelForDecision, and give the folder that save_pretrained writes."
)
_REFUSALS = {
    "decider_config.json": "decider's format is not read.",
    "decision_config.json": f"pplx-decider's format is not read. {_SAVE_AGAIN}",
    "judge_config.json": f"JEV's own format is not read. {_SAVE_AGAIN}",
}
_MARKER_FILES = (*_CONVERTERS, *_REFUSALS)


def is_published(location: Location) -> bool:
    return any((location / name).is_file() for name in _MARKER_FILES)


def _require_source(ref: ChatRef | HubRef) -> None:
    if not ref.source:
        raise InputError(f"Give a hub id or a folder after {ref}")
    if ref.source.startswith(("/", ".", "~")) and not is_folder(ref.source):
        raise InputError(f"There is no folder {ref.source!r}.")


def fetch_chat(ref: ChatRef) -> tuple[ChatRef, Checkpoint]:
    """Returns the name of these very weights, and their checkpoint."""
    _require_source(ref)
    backbone = pin(ref.source)
    pinned = ChatRef(backbone.pinned_name)
    key = [backbone.files, chat.ORDERS, chat.PRIOR_WEIGHT, chat.CUE, repr(chat.WORDS)]
    return pinned, _converted_once(pinned, key, backbone.name, lambda: chat.convert(backbone))


def _open(ref: HubRef, to_copy: bool = False) -> tuple[Repository, str]:
    _require_source(ref)
    repository, marker = Repository.open(ref.source, _MARKER_FILES, to_copy)
    if marker is None:
        raise InputError(
            f"{ref} is not a decision model of kev, any2jev, laya or transformers: it has none of "
            f"{', '.join(_CONVERTERS)}. For a chat model, write chat:{ref.source}."
        )
    if marker in _REFUSALS:
        raise InputError(f"{ref} is refused: {_REFUSALS[marker]}")
    return repository, marker


def fetch_published(ref: HubRef) -> tuple[HubRef, Checkpoint]:
    """Returns the name of these very weights, and their checkpoint."""
    repository, marker = _open(ref)
    pinned = HubRef(repository.pinned)
    convert = partial(_CONVERTERS[marker], repository)
    key = pins.hash_model(repository.folder) if repository.folder and not repository.source.revision else None
    checkpoint = _converted_once(pinned, key, repository.name, convert)
    # Only the conversion tells its base, whose folder may have changed since.
    base = checkpoint.manifest().spec.backbone
    if base.files and is_folder(base.name) and (files := pin(base.name).files) != base.files:
        checkpoint = _converted_once(pinned, [key, files], repository.name, convert)
    return pinned, checkpoint


def snapshot(model: str) -> tuple[Backbone, Location]:
    """Copies a backbone, a chat model, or a published model and its base, from the hub to the storage."""
    ref = parse_ref(model)
    name = model if isinstance(ref, FolderRef) else model.partition(":")[2]
    if isinstance(ref, RegisteredRef):
        raise InputError(f"{model} is in the registry. Give the hub id of its backbone.")
    if not isinstance(ref, HubRef) or is_folder(name):
        return backbones.snapshot(name)
    repository, marker = _open(ref, to_copy=True)
    source = repository.source
    # Converting fetches just the files that a node will need, and shows that they fit together.
    with error_prefix(model):
        converted = _CONVERTERS[marker](repository)
        if converted.whole_backbone:
            deque(converted.whole_backbone[1], maxlen=0)
        elif converted.spec.backbone == source:
            hub.fetch_weights(source)
    folder = repository.required(marker).parents[len(PurePosixPath(repository.subfolder).parts)]
    return source, snapshots.save(source, name.partition("@")[2] or None, folder)


def _converted_once(
    ref: ChatRef | HubRef, key: object, source: str, convert: Callable[[], Converted]
) -> Checkpoint:
    """`key` is whatever else the result depends on, as JSON."""
    name = re.sub(r"[^\w.-]", "_", Location(source).name, flags=re.ASCII).lstrip("._-")[:100] or "model"
    digest = hashlib.sha256(json.dumps([_CONVERSION_RULES, str(ref), key]).encode()).hexdigest()[:16]
    with error_prefix(str(ref)):
        folder = downloaded(f"converted-{digest}", lambda folder: convert().write(name, folder))
    return Checkpoint(folder, converted_from=str(ref))
