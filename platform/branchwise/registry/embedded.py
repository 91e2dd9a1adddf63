"""The registry's SQLite file in the home: making it whole, and following the home when that moves."""

import logging
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote, urlparse

from mlflow import MlflowClient

from branchwise.errors import BranchwiseError
from branchwise.storage.home import DISK_ADVICE, exclusively, home
from branchwise.storage.scratch import scratch_folder

ARTIFACTS = "artifacts"
_WAITING_SECONDS = 60
_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)

logger = logging.getLogger(__name__)


def database() -> Path:
    return home() / "mlflow.db"


def explain_fault(cause: BaseException | str) -> BranchwiseError:
    """Returns the error to raise. SQLite's own words tell a full or protected disk from a damaged file."""
    if "locked" in str(cause):
        mend = "Another process holds it. Try again."
    elif any(sign in str(cause).lower() for sign in ("readonly", "full", "i/o", "unable to open", "errno")):
        mend = DISK_ADVICE
    else:
        mend = (
            "Restore it from a copy. Or move it away to start an empty registry, and `branchwise models "
            f"import` the folders {home() / ARTIFACTS}/NAME/RUN/artifacts/checkpoint."
        )
    return BranchwiseError(f"The registry {database()} cannot be used: {cause}. {mend}")


def ready_uri() -> str:
    """Readies the database and returns its absolute URI, since workers have other working directories."""
    path = database()
    try:
        if not path.exists():
            _create(path)
        with closing(sqlite3.connect(path, _WAITING_SECONDS)) as connection, connection:
            _follow_the_home(connection)
    except (sqlite3.Error, OSError) as error:
        raise explain_fault(error) from None
    return make_uri(path)


def make_uri(path: Path) -> str:
    """Returns the file's SQLite URI, in which a % or a ? stays part of the path."""
    return "sqlite:///" + str(path).replace("%", "%25").replace("?", "%3F")


def _create(path: Path) -> None:
    """Creates the database whole or not at all: MLflow builds it in many steps, and cannot resume them."""
    with exclusively(path.with_suffix(".lock")), scratch_folder(path.parent) as scratch:
        if not path.exists():
            uri = make_uri(scratch / path.name)
            MlflowClient(uri, uri).search_registered_models()
            (scratch / path.name).rename(path)


def _follow_the_home(connection: sqlite3.Connection) -> None:
    """Updates the artifacts' absolute URIs that MLflow stores, which a move or a copy leaves behind."""
    for name, before in connection.execute("SELECT name, artifact_location FROM experiments").fetchall():
        folder = home() / ARTIFACTS / name
        old_folder = Path(unquote(urlparse(before or "").path))
        is_ours = str(before).startswith("file:") and old_folder.parts[-2:] == (ARTIFACTS, name)
        if not is_ours or old_folder == folder:
            continue
        if old_folder.exists() and not folder.exists():
            logger.warning("Warning: this home has no %s, so it uses and adds to %s.", folder, old_folder)
        else:
            for table, column in _LOCATIONS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :now || substr({column}, length(:before) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:before) + 1) = :before || '/'",
                    {"before": before, "now": folder.as_uri()},
                )
