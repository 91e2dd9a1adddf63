"""Writing into one folder damages no other, and what is damaged is refused."""

import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save

from archives import ARCHIVES, check_answers, unpacked
from branchwise import Decider, InputError
from branchwise.formats.manifest import Manifest
from branchwise.lifecycle.revisions import write_revision
from branchwise.loading.resolve import fetch_model
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import Registry
from branchwise.storage import checksums
from branchwise.storage.home import downloaded
from branchwise_pipelines.clean.job import clean
from calling import command

HEAD = "head.safetensors"


@pytest.fixture
def old(tmp_path):
    with unpacked(ARCHIVES / "version-1.tar.xz", tmp_path) as root:
        yield root


def stored(uri):
    return Path(Registry().resolve(uri).source.removeprefix("file://"))


def overwrite_head(folder):
    """With a valid head of the same size, in place, keeping the file's times as `cp -p` may."""
    file = folder / HEAD
    before = file.stat()
    content = save({name: value + 1 for name, value in load_file(file).items()})
    file.chmod(0o644)
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (file.stat().st_size, file.stat().st_ino) == (before.st_size, before.st_ino)


def verify_all():
    for version in Registry().versions():
        Registry().verify(version)


def test_writing_into_a_checkpoint_a_download_or_a_successor_damages_nothing_else(old, capsys):
    (checkpoint,) = old.glob("home/checkpoints/*")
    command(capsys, "calibrate", checkpoint, "boxes.csv")
    uri = import_version(Registry(), checkpoint).uri
    successor = command(capsys, "thresholds", uri, "boxes.csv", "costs.yaml")["model"]
    downloads = [fetch_model(name).checkpoint.folder for name in (uri, successor)]
    assert not any((folder / HEAD).stat().st_mode & 0o222 for folder in (*downloads, stored(successor)))
    head = checksums.hash_file(checkpoint / HEAD)
    for folder in (checkpoint, *downloads):
        overwrite_head(folder)
    verify_all()
    for name in (uri, successor):
        assert checksums.hash_file(fetch_model(name).checkpoint.folder / HEAD) == head

    overwrite_head(stored(successor))
    overwrite_head(downloads[1])
    with pytest.raises(InputError, match=f"{successor} is damaged: {HEAD} has changed"):
        Decider.load(successor)
    with pytest.raises(InputError, match=f"{HEAD} has changed"):
        import_version(Registry(), stored(successor))
    Registry().verify(Registry().resolve(uri))
    run = Registry().client.get_run(Registry().resolve(successor).run_id)
    assert run.info.run_name.endswith(f"{uri.removeprefix('models:/')}, with costs")
    assert run.info.run_id in (stored(successor) / "MLmodel").read_text()


@pytest.mark.parametrize("mend", [lambda: fetch_model("models:/boxes/1"), lambda: clean((), lambda _: True)])
def test_the_hard_links_of_an_earlier_home_are_parted(old, mend):
    (checkpoint,) = old.glob("home/checkpoints/*")
    download = fetch_model("models:/boxes/1").checkpoint.folder
    for folder in (stored("models:/boxes/1"), stored("models:/boxes/2"), download):
        (folder / HEAD).unlink()
        os.link(checkpoint / HEAD, folder / HEAD)
    mend()
    assert (checkpoint / HEAD).stat().st_nlink == 1
    assert not any(file.stat().st_mode & 0o222 for file in old.glob(f"home/artifacts/**/{HEAD}"))
    overwrite_head(checkpoint)
    verify_all()
    check_answers("models:/boxes/1", old)


def test_a_checkpoint_with_another_head_is_not_imported_with_or_without_checksums(old, capsys):
    (checkpoint,) = old.glob("home/checkpoints/*")
    assert not (checkpoint / checksums.FILE).exists()
    assert import_version(Registry(), checkpoint).uri == "models:/boxes/1"
    revised = shutil.copytree(checkpoint, old / "revised")
    command(capsys, "calibrate", revised, "boxes.csv")
    assert import_version(Registry(), revised).uri == "models:/boxes/3"

    for folder in (shutil.copytree(checkpoint, old / "copy"), checkpoint, revised):
        overwrite_head(folder)
        with pytest.raises(InputError, match=f"damaged: {HEAD} has changed"):
            import_version(Registry(), folder)
    for folder in (checkpoint, revised):  # a revision does not make it pass for sound
        write_revision(folder, Manifest.read(folder).model_copy(update={"policies": []}))
        with pytest.raises(InputError, match=f"damaged: {HEAD} has changed"):
            import_version(Registry(), folder)
    assert len(Registry().versions()) == 3


def test_a_download_that_was_only_touched_is_not_fetched_again(old):
    calls = []

    def fetch():
        return downloaded("key", lambda folder: calls.append((folder / "file").write_text("abc"))) / "file"

    os.utime(fetch(), (0, 0))
    fetch().write_text("xyz")
    assert len(calls) == 1
    os.utime(old / "home/downloads/key/file", (1, 1))
    assert (fetch().read_text(), len(calls)) == ("abc", 2)
