"""A checkpoint's files, and whether they are whole. It loads no model."""

import json
import shutil
from pathlib import Path

from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from branchwise.errors import InputError
from branchwise.model.manifest import MANIFEST, Manifest
from branchwise.model.tokens import TextEncoder

ADAPTER = "adapter"
BACKBONE = "backbone"
HEAD = "head.safetensors"
INDEX = "model.safetensors.index.json"
NGRAMS = "ngrams.safetensors"
TOKENIZER = "tokenizer.json"
TRAINED_STATES = "trained_states.safetensors"


def damaged(folder: Path, reason: str) -> InputError:
    return InputError(f"The checkpoint {folder} is damaged ({reason}). Copy it again from its source.")


def require_weights(folder: Path) -> Manifest:
    manifest, needed = Manifest.read(folder), [HEAD, TOKENIZER]
    if manifest.has_adapter:
        needed += [f"{ADAPTER}/adapter_config.json", f"{ADAPTER}/adapter_model.safetensors"]
    if manifest.has_full_weights:
        needed += [f"{BACKBONE}/config.json", f"{BACKBONE}/{INDEX}"]
    for name in needed:
        if not (folder / name).is_file():
            raise damaged(folder, f"{name} is missing")
    return manifest


def check_files(folder: Path) -> Manifest:
    """For a folder with no checksums: every file is there, and none is cut short."""
    manifest = require_weights(folder)
    paths = {folder / TRAINED_STATES, *folder.rglob("*.safetensors"), *folder.rglob("*.json")}
    for path in sorted(paths | ({folder / NGRAMS} if manifest.profile else set())):
        try:
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            else:
                with safe_open(path, "numpy"):
                    pass
        except (SafetensorError, OSError, ValueError) as error:
            raise damaged(folder, f"{path.relative_to(folder)}: {error}") from None
    return manifest


def load_encoder(folder: Path) -> TextEncoder:
    try:
        return TextEncoder(Tokenizer.from_file(str(folder / TOKENIZER)))
    except Exception as error:  # tokenizers raises nothing narrower
        raise damaged(folder, f"{TOKENIZER}: {error}") from None


def match_modes(folder: Path) -> None:
    """safetensors writes for the owner alone, whatever the umask."""
    for path in folder.rglob("*.safetensors"):
        if path.stat().st_nlink == 1:  # one that is shared with another checkpoint stays as it is
            shutil.copymode(folder / MANIFEST, path)
