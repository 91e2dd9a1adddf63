"""What a job takes along, so that it needs nothing more of the machine that submitted it.

Code and settings go in the job's working folder. Data and models go to the storage.
"""

import logging
import os
import shutil
from collections.abc import Mapping
from itertools import chain
from pathlib import Path

import yaml

from branchwise.artifacts.dataset import Dataset
from branchwise.artifacts.ref import BaseRef, FolderRef, ImportedRef, parse_ref
from branchwise.errors import InputError
from branchwise.formats.manifest import Manifest
from branchwise.loading.resolve import is_published_folder
from branchwise.storage import checksums
from branchwise.storage.location import STORAGE_VARIABLE, Location, is_uri, refuse_secret
from branchwise_pipelines.decision_log.source import LoggedDecisions
from branchwise_pipelines.recipe.functions import UserFunction
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.tables.files import is_absolute, list_files
from branchwise_pipelines.tables.inputs import detect_format

logger = logging.getLogger(__name__)


class JobBundle:
    """Gathers what a job needs. Each method takes a local name, and returns the one that the job can use."""

    def __init__(self, folder: Path, storage: Location | None) -> None:
        self.folder = folder
        self._storage = storage
        self._packed: dict[Path, str] = {}

    def file(self, path: Path) -> str:
        """Copies a file to the job's working folder, and returns its name there."""
        if path not in self._packed:
            self._packed[path] = name = f"{len(self._packed)}/{path.name}"
            (self.folder / name).parent.mkdir()
            shutil.copyfile(path, self.folder / name)
        return self._packed[path]

    def function(self, reference: str) -> str:
        """Takes a function's file along. A module is not taken, and must be installed on the nodes."""
        module, _, name = reference.rpartition(":")
        if not module.endswith(".py"):
            return reference
        UserFunction.named(reference)
        return f"{self.file(Path(module))}:{name}"

    def _uploaded(self, files: Mapping[str, Path], name: str) -> Location:
        """Returns the folder of the uploaded files. The same files always get the same one, and go once."""
        if self._storage is None:
            raise InputError(
                f"The cluster cannot read {next(iter(files.values()))}, which is on this machine. To have it "
                f"uploaded, set {STORAGE_VARIABLE}, or `submit`'s --storage. Or copy it to a store, and give "
                "its URI."
            )
        sums = {file_name: checksums.hash_file(path) for file_name, path in files.items()}
        location = self._storage / "uploads" / checksums.digest(sums)[:16] / name
        if not location.is_whole():
            size = sum(path.stat().st_size for path in files.values())
            logger.info("Uploading %.1f MB to %s", size / 1e6, location)
            location.upload(files, sums)
        return location

    def whole_folder(self, location: str) -> str:
        if is_uri(location):
            return refuse_secret(location)
        folder = Path(location).expanduser().resolve()
        files = {name: folder / name for name in checksums.list_names(folder) if not name.startswith(".")}
        if not files:
            raise InputError(f"There is no folder of files at {folder}.")
        return str(self._uploaded(files, folder.name))

    def model(self, model: str) -> str:
        ref = parse_ref(model)
        if isinstance(ref, BaseRef):
            return str(BaseRef(self._backbone(ref.backbone)))
        if isinstance(ref, ImportedRef):
            return str(type(ref)(self._backbone(ref.source)))
        if not isinstance(ref, FolderRef):
            return model
        if not (is_uri(model) or is_published_folder(model)):
            manifest = Manifest.read(Path(model).expanduser())
            if not manifest.has_full_weights and manifest.spec.backbone.name.startswith("/"):
                logger.warning("Warning: every node needs its backbone at %s.", manifest.spec.backbone.name)
        return self.whole_folder(model)

    def _backbone(self, name: str) -> str:
        return self.whole_folder(name) if Path(name).expanduser().is_dir() else refuse_secret(name)

    def data(self, location: str) -> str:
        """Uploads a file, folder or glob, a data set or one of its splits, and returns where it then is."""
        if is_uri(location):
            return refuse_secret(location)
        path = Path(location).expanduser().resolve()
        if ingested := Dataset.find(path):
            dataset, split = ingested
            uploaded = Location(self.whole_folder(str(dataset)))
            return str(uploaded / split if split else uploaded)
        # Of a folder, the job chooses among all the files, as it would here.
        files = list_files(".", location, any_suffix=True)
        top = Path(os.path.commonpath([Path(file.path).parent for file in files]))
        while "=" in top.name and f"{top.name}/" in files[0].name:  # it gives a column
            top = top.parent
        names = {f"data/{Path(file.path).relative_to(top)}": Path(file.path) for file in files}
        uploaded = self._uploaded(names, "files")
        if path.is_file():
            return str(uploaded / next(iter(names)))
        return str(uploaded / ("data" if path.is_dir() else "data/**"))

    def recipe(self, recipe: Recipe, with_data: bool = True) -> str:
        recipe = recipe.model_copy(deep=True)
        if with_data:
            self._upload_sources(recipe)
            if "backbone" in recipe.model_fields_set:
                recipe.backbone = self._backbone(recipe.backbone)
            if recipe.baseline and "baseline" in recipe.model_fields_set:
                recipe.baseline = self._backbone(recipe.baseline)
            # Each is assigned even if empty, which marks it as set.
            recipe.start_from = recipe.start_from and self.model(recipe.start_from)
            recipe.replay_from = recipe.replay_from and list(map(self.whole_folder, recipe.replay_from))
            if recipe.teacher and recipe.teacher.model and not recipe.teacher.url:
                recipe.teacher.model = self.model(recipe.teacher.model)
            if recipe.escalate:
                recipe.escalate.to = self.model(recipe.escalate.to)
            if "encoder" in recipe.off_topic.model_fields_set:
                recipe.off_topic.encoder = self._backbone(recipe.off_topic.encoder)
            for sheet in recipe.reviewed:
                sheet.file = self.data(sheet.file)
        for stage in (recipe.train, *recipe.train.stages):
            if stage.reward:
                stage.reward = self.function(stage.reward) if stage is not recipe.train else None
        for source in recipe.sources:
            if source.function:
                source.function = self.function(source.function)
        document = recipe.model_dump(mode="json", exclude_unset=True)
        (self.folder / "recipe.yaml").write_text(yaml.safe_dump(document, sort_keys=False), "utf-8")
        return "recipe.yaml"

    def _upload_sources(self, recipe: Recipe) -> None:
        """Uploads the sources' local files, and replaces each pattern with the files that it matched."""
        root = recipe.data_root
        matched = {}
        whole = {}  # text files are labelled by their folders, so their location is kept
        for number, source in enumerate(recipe.sources):
            if source.dataset and Path(root, source.dataset).exists():
                raise InputError(
                    f"sources.{number}.dataset is a folder on this machine. List its `files` instead."
                )
            if source.decisions:
                source.decisions = self.whole_folder(str(LoggedDecisions.at(root, source.decisions).log.root))
            if source.dataset:
                continue
            for location in chain.from_iterable(source.files.values()):
                if is_uri(location) or (is_uri(root) and not is_absolute(location)):
                    continue
                files = list_files(root, location, any_suffix=bool(source.format))
                matched[number, location] = [Path(file.path) for file in files]
                if detect_format(files[0], source) == "text":
                    whole[number, location] = Path(os.path.normpath(Path(root, Path(location).expanduser())))
        if not matched:
            return
        paths = list(chain.from_iterable(matched.values()))
        folders = [path.parent for path in (*paths, *whole.values())]
        if not is_uri(root):
            folders.append(Path(root))
        top = Path(os.path.commonpath(folders))
        # One level down, where no file of the user's can meet the checksums.
        uploaded = self._uploaded({f"data/{path.relative_to(top)}": path for path in paths}, "files") / "data"
        recipe.data_root = root if is_uri(root) else str(uploaded)

        def moved(number: int, location: str) -> list[str]:
            key = number, location
            chosen = [whole[key]] if key in whole else matched.get(key, ())
            names = [str(path.relative_to(top)) for path in chosen]
            if not names:
                return [location]
            return [str(uploaded / name) for name in names] if is_uri(root) else names

        for number, source in enumerate(recipe.sources):
            source.files = {
                split: [new for location in locations for new in moved(number, location)]
                for split, locations in source.files.items()
            }
