"""Looking at registered versions, rolling an alias back, and ending a canary's trial."""

from dataclasses import asdict
from pathlib import Path

from branchwise.artifacts.ref import CHAMPION, AliasRef, ImportedRef, ModelName, VersionRef, parse_ref
from branchwise.contract.results import ModelResult
from branchwise.errors import BranchwiseError, InputError
from branchwise.formats.manifest import MANIFEST, Manifest
from branchwise.lifecycle.name_changes import describe_name_changes
from branchwise.lifecycle.results.versions import (
    CanaryStopped,
    History,
    Rollback,
    VersionDetails,
    VersionList,
    VersionSummary,
)
from branchwise.loading.endpoints import require_allowed
from branchwise.loading.resolve import fetch_model, find_model, is_published_folder
from branchwise.registry.aliases import Aliases, check_names
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import Registry


def list_versions() -> VersionList:
    summaries = [VersionSummary(model=version.uri, **asdict(version)) for version in Registry().versions()]
    return VersionList(models=summaries)


def describe_version(uri: str) -> VersionDetails:
    version = Registry().resolve(uri)
    model = find_model(version.ref)
    return VersionDetails(
        model=version.uri,
        backbone=model.manifest.spec.backbone.name,
        questions=model.questions.listing(),
        manifest=model.manifest.model_dump(mode="json"),
        **asdict(version),
    )


def import_model(name: str) -> ModelResult:
    """Registers an export, a checkpoint folder, a chat model or a published one."""
    ref = parse_ref(name)
    folder = Path(name).expanduser()
    if not (isinstance(ref, ImportedRef) or folder.is_dir()):
        raise InputError(f"There is no folder {name!r}. Give a folder, chat:HUB_ID or hub:HUB_ID.")
    if isinstance(ref, ImportedRef) or is_published_folder(name):
        from branchwise.artifacts import weights
        from branchwise.model.compute import Compute

        checkpoint = fetch_model(ref).checkpoint
        assert checkpoint
        # Only loading shows whether others' files fit together. In bf16, that mostly just maps them.
        weights.load(checkpoint, Compute.for_training("bf16"))
        return ModelResult(model=import_version(Registry(), checkpoint.folder, name).uri)
    if (folder / MANIFEST).is_file():
        require_allowed(Manifest.read(folder), name)
    return ModelResult(model=import_version(Registry(), folder).uri)


def _whole_model(text: str) -> ModelName:
    model = ModelName.parse(text)
    if model.has_version:
        raise InputError(f"Give the model's name, as in {model.name}, and not a version.")
    return model


def history(name: str) -> History:
    model = _whole_model(name)
    moves = Aliases(Registry(), model.name).history(model.alias)
    return History(
        history=[move.model_dump(mode="json", exclude={"format_version", "is_pending"}) for move in moves]
    )


def roll_back(name: str, alias: str | None, reason: str | None) -> Rollback:
    model = _whole_model(name)
    alias = alias or model.alias or CHAMPION
    check_names(alias, reason)
    move = Aliases(Registry(), model.name).roll_back(alias, reason)
    result = Rollback(
        model=str(VersionRef(model.name, move.version)),
        alias=str(AliasRef(model.name, alias)),
        undone=str(VersionRef(model.name, move.previous)) if move.previous else None,
    )
    # The alias has moved already: a version that cannot be read is a good reason to roll back.
    try:
        if result.undone and (
            notes := describe_name_changes(*map(find_model, (result.undone, result.model)))
        ):
            result.notes = notes
    except BranchwiseError as error:
        result.notes = [f"Whether the answers' names change is not known. {error}"]
    return result


def stop_canary(name: str, alias: str) -> CanaryStopped:
    aliases = Aliases(Registry(), name)
    canary = aliases.canary(alias)
    aliases.set_canary(alias, None)
    return CanaryStopped(stopped=str(VersionRef(name, canary.version)) if canary else None)
