"""Reading a recipe from YAML, with overrides from the command line."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from branchwise.artifacts.ref import BaseRef, FolderRef, ImportedRef, parse_ref
from branchwise.contract.schema import Section, validated
from branchwise.errors import InputError, error_prefix
from branchwise.formats.yaml import parse_yaml
from branchwise.storage.location import is_uri, refuse_secret
from branchwise.storage.text import open_text
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.teaching import Escalate, Teacher

# Mappings whose keys may look like the numbers of list items.
_KEYED_BY_USERS = ("label_map", "questions", "costs", "redact")
# Sections that may be one word, and then have no key for an override to change.
_SHORT_FORMS: dict[str, type[Section]] = {"teacher": Teacher, "escalate": Escalate}


def apply_override(document: dict[str, Any], override: str) -> None:
    path, equals, text = override.partition("=")
    if not (path and equals):
        raise InputError(f"{override!r} is not an override. Write KEY=VALUE, as in train.steps=20.")
    *parents, last = path.split(".")
    node: Any = document
    try:
        for key, following in pairwise([*parents, last]):
            if isinstance(node, list) and key == str(len(node)):  # one more item
                node.append({})
            if isinstance(node, dict) and node.get(key) is None:
                node[key] = [{}] if following.isdigit() and key not in _KEYED_BY_USERS else {}
            node = node[int(key) if isinstance(node, list) else key]
        # As YAML, a lone separator such as | or a comma would be syntax.
        value = text if len(text) == 1 and text != "~" else parse_yaml(text, override)
        node[int(last) if isinstance(node, list) else last] = value
    except InputError:
        raise
    except (IndexError, TypeError, ValueError):
        raise InputError(
            f"The recipe has no {path}. Number list items from 0, as in train.stages.0.lr."
        ) from None


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """Reads a recipe. A path is relative to its folder, or in an override to the working directory."""
    with open_text(path) as file:
        document = parse_yaml(file.read(), str(path))
    if not isinstance(document, dict):
        raise InputError(
            f"{path} is not a recipe. A recipe is a YAML mapping with at least `name` and `sources`."
        )
    overridden = {override.partition("=")[0] for override in overrides}
    if "backbone" in overridden and str(document.get("start_from")).startswith("hub:"):
        del document["start_from"]  # a published model fits no other backbone
    if any(
        override.startswith(("start_from=chat:", "start_from=hub:", "start_from=models:"))
        for override in overrides
    ):
        for key in ("backbone", "layout", "prefixes", "layers"):  # they describe the model that it replaces
            document.pop(key, None)
    for override in overrides:
        section, dot, _ = override.partition("=")[0].partition(".")
        if dot and section in _SHORT_FORMS:
            document[section] = _SHORT_FORMS[section].expand(document.get(section))
        apply_override(document, override)
    with error_prefix(str(path)):
        recipe = validated(Recipe, document)
        files = [file for source in recipe.sources for listed in source.files.values() for file in listed]
        replayed = recipe.replay_from or []
        for location in (
            recipe.backbone,
            recipe.baseline,
            recipe.data_root,
            recipe.start_from,
            recipe.teacher and recipe.teacher.model,
            recipe.escalate and recipe.escalate.to,
            recipe.off_topic.encoder,
            *(sheet.file for sheet in recipe.reviewed),
            *(source.decisions for source in recipe.sources),
            *replayed,
            *files,
        ):
            refuse_secret(location or "")

    def anchor(*keys: str) -> Path:
        return Path() if overridden.intersection(keys) else path.parent

    def anchored(key: str, location: str) -> str:
        folder = anchor(key, key.partition(".")[0])
        return location if is_uri(location) else str((folder / Path(location).expanduser()).resolve())

    def anchored_backbone(key: str, name: str) -> str:
        return anchored(key, name) if Path(anchored(key, name)).is_dir() else name

    def anchored_model(key: str, model: str) -> str:
        ref = parse_ref(model)
        if isinstance(ref, FolderRef):
            return anchored(key, ref.folder)
        if isinstance(ref, BaseRef):
            return str(BaseRef(anchored_backbone(key, ref.backbone)))
        return str(type(ref)(anchored_backbone(key, ref.source))) if isinstance(ref, ImportedRef) else model

    # Only a key that changes is assigned, since that marks it as given.
    if (backbone := anchored_backbone("backbone", recipe.backbone)) != recipe.backbone:
        recipe.backbone = backbone
    if recipe.baseline and (baseline := anchored_backbone("baseline", recipe.baseline)) != recipe.baseline:
        recipe.baseline = baseline
    if "encoder" in recipe.off_topic.model_fields_set:
        recipe.off_topic.encoder = anchored_backbone("off_topic.encoder", recipe.off_topic.encoder)
    recipe.data_root = anchored("data_root", recipe.data_root)
    if recipe.start_from:
        recipe.start_from = anchored_model("start_from", recipe.start_from)
    if recipe.teacher and recipe.teacher.model and not recipe.teacher.url:
        recipe.teacher.model = anchored_model("teacher.model", recipe.teacher.model)
    if recipe.escalate:
        recipe.escalate.to = anchored_model("escalate.to", recipe.escalate.to)
    for sheet in recipe.reviewed:
        sheet.file = anchored("reviewed", sheet.file)
    if recipe.replay_from:
        recipe.replay_from = [anchored("replay_from", folder) for folder in recipe.replay_from]
    for number, stage in enumerate(recipe.train.stages):
        if stage.reward:
            is_shared = stage.reward == recipe.train.reward
            keys = ["train.reward"] if is_shared else ["train.stages", f"train.stages.{number}.reward"]
            stage.reward = anchored_function(stage.reward, anchor(*keys))
    for number, source in enumerate(recipe.sources):
        if source.function:
            source.function = anchored_function(source.function, anchor(f"sources.{number}.function"))
    return recipe


def anchored_function(function: str, folder: Path) -> str:
    """Returns `FILE.py:NAME` with its file made absolute from `folder`, and `MODULE:NAME` as it is."""
    file, _, name = function.rpartition(":")
    return f"{(folder / Path(file).expanduser()).resolve()}:{name}" if file.endswith(".py") else function
