"""A backbone's files from the Hugging Face hub, each asked for by name, since a mirror may list nothing.

The hub is asked only for what the cache lacks, so a machine that has the files talks to nobody.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HTTPError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from branchwise.errors import InputError, first_line
from branchwise.model.family import FAMILIES
from branchwise.model.spec import Backbone

_SETTINGS = "tokenizer_config.json"
_EXTRAS = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
# A repository has its vocabulary in at least one of these forms.
_VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("tokenizer.model",))
TOKENIZER_FILES = (_SETTINGS, *_EXTRAS, *(name for names in _VOCABULARIES for name in names))

WHAT_TO_GIVE = "Give a hub id or a folder with a config, safetensors weights and a tokenizer."
_LOG_IN = "set HF_TOKEN on every node, or run `branchwise snapshot` on a machine that has it."

logger = logging.getLogger(__name__)


def has_vocabulary(folder: Path) -> bool:
    return any(all((folder / name).is_file() for name in names) for names in _VOCABULARIES)


def fetch_config(backbone: Backbone) -> Path:
    """Returns the cache's folder, which is named after the commit."""
    with _explained(backbone):
        return _download(backbone, CONFIG_NAME).parent


def fetch_latest_config(backbone: Backbone) -> Path:
    """Fetches the config of the commit that a branch or tag names now or, offline, in the cache."""
    with _explained(backbone):
        return Path(hf_hub_download(backbone.name, CONFIG_NAME, revision=backbone.revision)).parent


def fetch_tokenizer(backbone: Backbone) -> Path:
    folder = fetch_config(backbone)
    # The cache also remembers a file that the repository lacks.
    if has_vocabulary(folder) and try_to_load_from_cache(backbone.name, _SETTINGS, revision=folder.name):
        return folder
    pinned = Backbone(name=backbone.name, revision=folder.name)
    with _explained(backbone):
        # The vocabulary comes last, so that an interrupted fetch never passes for a whole one.
        for names in ((*_EXTRAS, *{family.embedder_file for family in FAMILIES}, _SETTINGS), *_VOCABULARIES):
            for name in names:
                _download_if_there(pinned, name)
            if has_vocabulary(folder):
                break
    return folder


def fetch_extras(backbone: Backbone, names: Sequence[str]) -> Path:
    """Fetches those of the files that the repository has. Without the first, it has none."""
    folder = fetch_config(backbone)
    pinned = Backbone(name=backbone.name, revision=folder.name)
    for name in names:
        try:
            # The cache also remembers a file that the repository lacks.
            if not try_to_load_from_cache(backbone.name, name, revision=folder.name):
                _download_if_there(pinned, name)
        except (OSError, HTTPError) as error:
            # A mirror's "not found" is not cached, so offline this may only be asking again.
            logger.warning(
                "Warning: the hub did not say whether %s has %s, so it is read without: %s",
                backbone.name,
                name,
                first_line(error),
            )
            break
        if not (folder / names[0]).is_file():
            break
    return folder


def fetch_weights(backbone: Backbone) -> Path:
    folder = fetch_config(backbone)
    pinned = Backbone(name=backbone.name, revision=folder.name)
    with _explained(backbone):
        is_sharded = (folder / SAFE_WEIGHTS_INDEX_NAME).is_file()
        if not is_sharded and _download_if_there(pinned, SAFE_WEIGHTS_NAME):
            return folder
        if not _download_if_there(pinned, SAFE_WEIGHTS_INDEX_NAME):
            raise FileNotFoundError("it has no safetensors weights.")
        index = json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_bytes())
        for shard in sorted(set(index["weight_map"].values())):
            _download(pinned, shard)
    return folder


def fetch_file(repository: Backbone, name: str) -> Path | None:
    with _explained(repository):
        # The cache also remembers a file that the repository lacks.
        cached = try_to_load_from_cache(repository.name, name, revision=repository.revision)
        return None if cached and not isinstance(cached, str) else _download_if_there(repository, name)


def fetch_first(repository: Backbone, names: Sequence[str]) -> tuple[str, str] | None:
    """Fetches the first of the files that is there, and returns its name and the commit."""

    def is_cached(name: str) -> bool:
        return isinstance(try_to_load_from_cache(repository.name, name, revision=repository.revision), str)

    with _explained(repository):
        cached_first = sorted(names, key=is_cached, reverse=True)
    for name in cached_first:
        if path := fetch_file(repository, name):
            return name, path.parents[name.count("/")].name
    return None


def _download(backbone: Backbone, name: str) -> Path:
    cached = try_to_load_from_cache(backbone.name, name, revision=backbone.revision)
    if isinstance(cached, str):
        return Path(cached)
    return Path(hf_hub_download(backbone.name, name, revision=backbone.revision))


def _download_if_there(backbone: Backbone, name: str) -> Path | None:
    try:
        return _download(backbone, name)
    except OSError as error:
        if _status(error) != HTTPStatus.NOT_FOUND:
            raise
        return None


def _status(error: Exception) -> int | None:
    """Returns the HTTP status behind an error, if there is one.

    A mirror's refusal lacks the hub's own headers, and the client wraps it as a lost connection.
    """
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return response.status_code if response else None


@contextmanager
def _explained(backbone: Backbone) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, HTTPError) as error:
        raise InputError(f"Cannot load the backbone {backbone.name!r}: {_advice(error)}") from None


def _advice(error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return f"it is gated. Accept its licence on the hub, and then {_LOG_IN}"
    if isinstance(error, RepositoryNotFoundError):
        return f"the hub shows no such repository. {WHAT_TO_GIVE} If it is private, {_LOG_IN}"
    if isinstance(error, RevisionNotFoundError):
        return "the hub has no such branch, tag or commit of it. Check what follows the @."
    if _status(error) == HTTPStatus.TOO_MANY_REQUESTS:
        return f"the hub is limiting this machine's requests. Try again later, or {_LOG_IN}"
    if _status(error) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        refusal = "the hub, or its mirror, does not serve it."
        return f"{refusal} {WHAT_TO_GIVE} If it is gated or private, {_LOG_IN}"
    return f"{first_line(error)} {WHAT_TO_GIVE} With no route to the hub, use `branchwise snapshot`."
