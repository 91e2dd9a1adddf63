"""SHA-256 checksums of a folder's files, to know that a copy is whole."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from branchwise.contract.json import load_json
from branchwise.errors import InputError, error_prefix

FILE = "checksums.json"
MLMODEL = "MLmodel"
# Each registry writes these for itself, the last when MLflow downloads a version.
NOT_SUMMED = (FILE, MLMODEL, "registered_model_meta")
# So it does an MLmodel's environment. In any other folder, such as a backbone's, these names are summed.
ENVIRONMENT = REQUIREMENTS, PYTHON_ENV, CONDA_ENV, WHEELS = (
    "requirements.txt",
    "python_env.yaml",
    "conda.yaml",
    "wheels",
)


def list_names(folder: Path) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file())
    left_out = NOT_SUMMED + (ENVIRONMENT if (folder / MLMODEL).is_file() else ())
    return [name for name in names if name.partition("/")[0] not in left_out]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_files(folder: Path, names: Sequence[str]) -> dict[str, str]:
    with ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(hash_file, map(folder.joinpath, names)), strict=True))


def hash_folder(folder: Path) -> dict[str, str]:
    return _hash_files(folder, list_names(folder))


def digest(sums: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(sums, sort_keys=True).encode()).hexdigest()


def find_change(listed: Mapping[str, str], actual: Mapping[str, str]) -> str | None:
    """Returns the first way in which the files differ from their list, or None."""
    for name in sorted({*listed, *actual}):
        if listed.get(name) != actual.get(name):
            fault = "is missing" if name not in actual else "has changed" if name in listed else "was added"
            return f"{name} {fault}"
    return None


def compare(listed: Mapping[str, str], actual: Mapping[str, str]) -> None:
    if change := find_change(listed, actual):
        raise InputError(f"{change}. Copy it again from its source.")


def read_listed(folder: Path) -> dict[str, str] | None:
    """Returns the checksums that the folder came with, if it has any."""
    file = folder / FILE
    if not file.is_file():
        return None
    with error_prefix(FILE):
        listed = load_json(file.read_bytes())
        if not isinstance(listed, dict):
            raise InputError("it lists no files. Copy it again from its source.")
    return listed


def checked(folder: Path, what: str) -> dict[str, str]:
    """Returns the files' checksums. A folder that came with others is refused."""
    with error_prefix(f"{what} is damaged"):
        listed = read_listed(folder)
        actual = hash_folder(folder)
        if listed is not None:
            compare(listed, actual)
    return actual


def verify(folder: Path, what: str, expected_digest: str | None = None, allows_others: bool = False) -> None:
    """Refuses a folder that differs from its checksums, or has none. It may allow files that they omit."""
    with error_prefix(f"{what} is damaged"):
        listed = read_listed(folder)
        if not listed:
            raise InputError(f"{FILE} is missing. Copy it again from its source.")
        names = (
            [name for name in listed if (folder / name).is_file()] if allows_others else list_names(folder)
        )
        actual = _hash_files(folder, names)
        compare(listed, actual)
        if expected_digest not in (None, digest(actual)):
            raise InputError("its files are not those that were registered. Copy it again from its source.")


def write(folder: Path, sums: Mapping[str, str]) -> None:
    scratch = folder / f".{FILE}"
    scratch.write_text(json.dumps(sums, indent=2))
    scratch.replace(folder / FILE)
