"""Finding and loading a pretrained backbone: in a folder, in a snapshot or on the hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoTokenizer

from branchwise.artifacts import hub, pins, snapshots
from branchwise.errors import ChangedFolderError, InputError, first_line
from branchwise.model.family import choose_family, get_family, get_traits
from branchwise.model.spec import Backbone, EncoderLayout, ModelSpec, Readouts, shorten
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.storage.location import Location, StorageError, is_uri

if TYPE_CHECKING:
    from branchwise.model.compute import Compute
    from branchwise.model.network import Network

# Real backbones pad their embeddings by a few hundred rows at most.
MIN_SHARE_OF_VOCABULARY = 0.25


@contextmanager
def _loading(backbone: Backbone) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, KeyError, StrictDataclassError) as error:
        reason = first_line(error)
        raise InputError(f"Cannot load the backbone {backbone.name!r}: {reason} {hub.WHAT_TO_GIVE}") from None


def _stored(backbone: Backbone, with_weights: bool = False) -> Path | None:
    """Returns the backbone's folder or its snapshot, or None if it must come from the hub."""
    if not is_folder(backbone.name):
        return snapshots.find_copy(backbone, with_weights)
    without = () if with_weights else snapshots.WEIGHTS
    location = Location.at(backbone.name)
    folder = location.download(without, never_changes=True)
    if backbone.files is None or not pins.find_change(backbone.files, folder, without):
        return folder
    folder = location.download(without)  # this machine's copy of a store's folder may be of other content
    if change := pins.find_change(backbone.files, folder, without):
        raise ChangedFolderError(
            f"The folder {backbone.name} is not as it was when the model was made: {change}. Restore it, or "
            "train or import a new version from it."
        )
    return folder


def _tokenizer_folder(backbone: Backbone) -> Path:
    folder = _stored(backbone)
    if not folder:
        return hub.fetch_tokenizer(backbone)
    if is_folder(backbone.name) or hub.has_vocabulary(folder):
        return folder
    # A snapshot without its tokenizer, which the storage may have gained since this machine's copy.
    folder = snapshots.latest_copy(backbone)
    if hub.has_vocabulary(folder):
        return folder
    try:
        folder = hub.fetch_tokenizer(backbone)
    except InputError:
        raise InputError(
            f"The snapshot of {backbone.name!r} has no tokenizer, and the hub did not give one. To complete "
            f"it, run `branchwise snapshot {backbone.name}@{backbone.revision}` on a machine that reaches "
            "the hub."
        ) from None
    with suppress(StorageError):  # serving nodes may only read
        snapshots.complete(backbone, folder)
    return folder


def is_folder(name: str) -> bool:
    return is_uri(name) or Path(name).expanduser().is_dir()


def _as_asked(name: str) -> Backbone:
    name, _, revision = name.partition("@")
    return Backbone(name=name, revision=revision or None)


def pin(name: str) -> Backbone:
    """Fixes a name to a folder's content, or to one commit on the hub: a snapshot's, if there is one."""
    if is_folder(name):
        location = Location.at(name)
        return Backbone(name=str(location), files=pins.pin_backbone(location))
    asked = _as_asked(name)
    commit = snapshots.find_commit(asked.name, asked.revision)
    return Backbone(name=asked.name, revision=commit or hub.fetch_config(asked).name)


def snapshot(name: str) -> tuple[Backbone, Location]:
    """Copies a backbone from the hub to the storage."""
    if is_folder(name):
        raise InputError(f"{name} is a folder, and `submit` uploads those itself. Give a hub id.")
    asked = _as_asked(name)
    folder = hub.fetch_latest_config(asked)
    pinned = Backbone(name=asked.name, revision=folder.name)
    config = read_text_config(folder, pinned)
    read_tokenizer(hub.fetch_tokenizer(pinned), pinned, config.vocab_size)
    hub.fetch_extras(pinned, choose_family(config).extra_files)
    return pinned, snapshots.save(pinned, asked.revision, hub.fetch_weights(pinned))


def read_config(folder: Path, backbone: Backbone) -> Any:
    with _loading(backbone):
        return AutoConfig.from_pretrained(str(folder), local_files_only=True, trust_remote_code=False)


def read_text_config(folder: Path, backbone: Backbone) -> Any:
    whole = read_config(folder, backbone)
    choose_family(whole, backbone.name)  # refuses a backbone that no family can run
    return whole.get_text_config()


def text_config(backbone: Backbone) -> Any:
    """Returns the config of the language model, which is all that is used of one that also reads images."""
    return read_text_config(_stored(backbone) or hub.fetch_config(backbone), backbone)


def load_config(spec: ModelSpec, tuned: Backbone | None = None) -> Any:
    """Returns the config of the layers that a model runs. `tuned` replaces its backbone."""
    return shorten(text_config(tuned or spec.backbone), spec.layers)


def with_layers(spec: ModelSpec, layers: int, tuned: Backbone | None = None) -> ModelSpec:
    """Returns the spec of the model's first layers, or says why those would not run."""
    config = load_config(spec, tuned)
    if layers > config.num_hidden_layers:
        raise InputError(f"The model has {config.num_hidden_layers} layers, so it cannot keep {layers}.")
    if layers == config.num_hidden_layers:
        return spec
    if reason := get_family(spec).refusal(shorten(config, layers)):
        raise InputError(f"The model cannot stop after layer {layers}: {reason}. Keep more layers.")
    return spec.model_copy(update={"layers": layers}, deep=True)


def read_tokenizer(folder: Path, backbone: Backbone, vocab_size: int = 0) -> Any:
    """Loads and checks a tokenizer: given no files, transformers makes up a tiny one for some families."""
    with _loading(backbone):
        pretrained = AutoTokenizer.from_pretrained(
            str(folder), local_files_only=True, trust_remote_code=False
        )
    if len(pretrained) < MIN_SHARE_OF_VOCABULARY * vocab_size:
        raise InputError(
            f"The backbone {backbone.name!r} is refused: its tokenizer has {len(pretrained):,} tokens, and "
            f"its config {vocab_size:,}. Its tokenizer.json is missing, or belongs to another model."
        )
    return pretrained


def load_tokenizer(backbone: Backbone) -> tuple[Any, SafeTokenizer]:
    vocab_size = text_config(backbone).vocab_size
    pretrained = read_tokenizer(_tokenizer_folder(backbone), backbone, vocab_size)
    return pretrained, SafeTokenizer(pretrained.backend_tokenizer)


def describe_backbone(
    name: str,
    readouts: Readouts | None = None,
    schema_first_from: int | None = None,
    layout: EncoderLayout | None = None,
    is_bundled: bool = False,
) -> tuple[ModelSpec, SafeTokenizer]:
    """Returns all that rendering needs for a new model. It loads no weights.

    `readouts` and `schema_first_from` are for a causal model, and an encoder ignores them. A backbone that
    `is_bundled` is part of a stored model, so it must be read in the same way by every release.
    """
    backbone = Backbone(name=name) if is_bundled else pin(name)
    config = text_config(backbone)
    family = choose_family(config)
    pretrained, tokenizer = load_tokenizer(backbone)
    folder = settings_folder(backbone, family.extra_files)
    spec = family.new_spec(backbone, pretrained, config, folder, layout)
    if not is_bundled:
        short_name = backbone.name if backbone.revision else Location(backbone.name).name
        family.adapt_to_embedder(spec, pretrained, config, folder, short_name)
    if get_traits(spec).has_readouts:
        spec.schema_first_from = schema_first_from
        spec.readouts = readouts or Readouts()
    return spec, tokenizer


def settings_folder(backbone: Backbone, names: Sequence[str] = ()) -> Path:
    """Returns the folder of the backbone's config, with those of the named files that it has."""
    return _stored(backbone) or hub.fetch_extras(backbone, names)


def whole_folder(backbone: Backbone) -> Path:
    """Returns the folder that holds the backbone with its weights, which are downloaded if need be."""
    return _stored(backbone, with_weights=True) or hub.fetch_weights(backbone)


def fetch_showing_progress(backbone: Backbone) -> None:
    transformers.logging.enable_progress_bar()  # the hub's too
    try:
        whole_folder(backbone)
    finally:
        transformers.logging.disable_progress_bar()


def load_network(
    spec: ModelSpec, tokenizer: SafeTokenizer, compute: "Compute", tuned: Backbone | None = None
) -> "Network":
    """Downloads the backbone if need be, and loads it under a new head. `tuned` replaces its weights."""
    backbone = tuned or spec.backbone
    text_config(backbone)
    folder = whole_folder(backbone)
    family = get_family(spec)
    with _loading(backbone):
        return family.network(family.renderer(spec, tokenizer), folder, compute)
