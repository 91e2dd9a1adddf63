"""The decision log's journal and its privacy, with real files, locks and killed processes."""

import json
import os
import random
import resource
import shutil
import stat
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from branchwise.errors import InputError
from branchwise.formats import journal
from branchwise.formats.decision_log import Decision, DecisionLog, new_request_id, read_lines
from branchwise.formats.journal import JournalWriter
from branchwise.storage.location import StorageError
from branchwise_serve.observability.log_file import LogFile

ARCHIVES = Path(__file__).parents[2] / "formats"
WRITER = """
import os, sys
from pathlib import Path
from branchwise.formats.journal import JournalWriter
writer = JournalWriter(Path(sys.argv[1]))
while True:
    request_id = "req_" + os.urandom(16).hex()
    writer.append(b'{"format_version": 1, "request_id": "%s"}' % request_id.encode())
    os.write(1, request_id.encode() + b"\\n")
"""


def line(request_id):
    return json.dumps({"format_version": 1, "request_id": request_id}).encode()


def write(log, count, writer=None):
    own, ids = writer or JournalWriter(log.journal), [new_request_id() for _ in range(count)]
    for request_id in ids:
        own.append(line(request_id))
    if not writer:
        own.close()
    return ids


def stored(log):
    return [request_id for file in log.files("decisions") for request_id, _ in read_lines(file)]


@pytest.fixture
def log(tmp_path):
    return DecisionLog.create(str(tmp_path / "log"), {})


@pytest.fixture(params=["path", "file URI", "bucket"])
def any_log(request, tmp_path):
    if request.param == "bucket":
        return DecisionLog.create(str(request.getfixturevalue("bucket") / "log"), {})
    return DecisionLog.create(("" if request.param == "path" else "file://") + str(tmp_path / "log"), {})


def test_what_killed_writers_acknowledged_is_stored_once_while_others_store_the_journal(log):
    def write_and_die(count):
        with subprocess.Popen([sys.executable, "-c", WRITER, log.journal], stdout=subprocess.PIPE) as process:
            ids = [process.stdout.readline() for _ in range(count)]
            process.kill()
            return b"".join([*ids, process.stdout.read()]).decode().split()

    def keep_storing(min_seconds):
        while not all(writer.done() for writer in writers):
            log.store_journal(min_seconds)

    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write_and_die, count) for count in (3000, 5000)]
        list(pool.map(keep_storing, (0, 0.001)))
    acknowledged, found = {one for writer in writers for one in writer.result()}, stored(log)
    assert len(acknowledged) >= 8000 and acknowledged <= set(found)
    assert len(found) == len(set(found)) <= len(acknowledged) + len(writers)
    assert not log.segments()


def test_a_segment_cut_at_any_byte_gives_its_whole_lines(log):
    ids = write(log, 2)
    (segment,) = log.segments()
    whole = segment.path.read_bytes()
    for size in range(len(whole) + 1):
        segment.path.write_bytes(whole[:size])
        assert [one for one, _ in segment.read()] == ids[: max(0, whole[:size].count(b"\n") - 1)]
    segment.path.write_bytes(whole[:-9])
    assert stored(log) == ids[:1]


def test_lines_that_a_power_cut_damaged_are_told_of_and_hold_up_no_others(log, caplog):
    ids = write(log, 3)
    (segment,) = log.segments()
    segment.path.write_bytes(segment.path.read_bytes().replace(line(ids[1]), bytes(70)))
    assert stored(log) == ids[::2]
    assert "lost 1 lines" in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_however_storing_fails_each_decision_is_read_once(any_log, monkeypatch, seed):
    monkeypatch.setattr(journal, "MAX_SEGMENT_BYTES", 400)
    rng, append = random.Random(seed), DecisionLog.append
    writers, ids = [JournalWriter(any_log.journal) for _ in range(2)], []

    def crashing(*arguments):
        if rng.random() < 0.5:  # between storing the file and removing the segment
            append(*arguments)
        raise StorageError("It crashed.")

    for _ in range(8):
        ids += write(any_log, rng.randrange(8), rng.choice(writers))
        with monkeypatch.context() as patch:
            patch.setattr(DecisionLog, "append", rng.choice([crashing, crashing, append]))
            assert sorted(stored(any_log)) == sorted(ids)
    assert sorted(stored(any_log)) == sorted(ids)
    assert not any_log.segments()
    for writer in writers:
        writer.close()


def test_a_reader_that_cannot_write_follows_a_segment_that_an_ingress_stores_meanwhile(log):
    ids = write(log, 2)
    obstacle = Path(str(log.root), "decisions", log.segments()[0].stored_name)
    (obstacle / "a folder in the file's place").mkdir(parents=True)
    with pytest.raises(StorageError):
        log.store_journal()
    (file,) = log.files("decisions")
    shutil.rmtree(obstacle)
    log.store_journal()
    assert [one for one, _ in read_lines(file)] == ids


def test_a_log_that_was_served_by_its_uri_is_whole_by_its_path(tmp_path):
    ids = write(DecisionLog.create(f"file://{tmp_path}", {}), 2)
    assert stored(DecisionLog.open(str(tmp_path))) == ids


def test_a_line_that_does_not_fit_is_refused_and_spoils_no_later_one(log):
    writer = JournalWriter(log.journal)
    ids = write(log, 1, writer)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (log.segments()[0].size() + 10, limits[1]))
    try:
        with pytest.raises(OSError, match="No space"):
            write(log, 1, writer)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    ids += write(log, 1, writer)
    writer.close()
    assert stored(log) == ids


def test_erasing_empties_this_journal_and_reaches_another_machines(any_log, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(DecisionLog, "segments", lambda _: [])
        elsewhere = write(any_log, 2)
        any_log.append("erased", [line(elsewhere[0])])
    here = write(any_log, 1)
    any_log.append("erased", [line(here[0])])
    assert not any_log.segments()
    assert stored(any_log) == [elsewhere[1], *here]  # for `feedback erase` to count and remove


def test_an_erasure_that_lands_while_a_segment_is_stored_is_not_missed(log, monkeypatch):
    ids = write(log, 2)
    erasures = iter([set(), {ids[0]}, {ids[0]}])
    monkeypatch.setattr(DecisionLog, "erased", lambda *_: next(erasures))
    assert stored(log) == ids[1:]


def test_retention_covers_the_journal(log):
    write(log, 1)
    today = datetime.now(UTC).date()
    log.expire(today + timedelta(89))
    assert log.segments()
    log.expire(today + timedelta(91))
    assert not log.segments() and not stored(log)


def test_a_newer_journal_is_refused_and_kept_and_holds_up_no_other(log):
    write(log, 1)
    (newer,) = log.segments()
    newer.path.write_bytes(b'{"format_version": 2}\n')
    write(log, 1)
    with pytest.raises(InputError, match="journal has format version 2"):
        stored(log)
    assert log.segments() == [newer]


@pytest.mark.parametrize("archive", sorted(ARCHIVES.glob("journal-*.tar.xz")), ids=lambda path: path.name)
def test_a_stored_journal_gives_its_decisions(archive, tmp_path):
    with tarfile.open(archive) as file:
        file.extractall(tmp_path, filter="data")
    log = DecisionLog.open(str(tmp_path / "log"))
    lines = [line for file in log.files("decisions") for _, line in read_lines(file)]
    assert [Decision.model_validate_json(line).state for line in lines] == ["stored", "both", "journalled"]
    assert log.manifest().redactor().text("ann@x.com 555-0199") == "[PII] [PII]"


def modes(folder):
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (folder, *folder.rglob("*"))}


PRIVATE = {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize("umask", [0, 0o022])
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_the_logs_are_private_whatever_the_umask(tmp_path, umask, scheme):
    before = os.umask(umask)
    try:
        log = DecisionLog.create(f"{scheme}{tmp_path}/log", {})
        log.learn_patterns({"A": "a"})
        write(log, 1)
        for kind in ("outcomes", "erased"):
            log.append(kind, [])
        log.rewrite(log.files("decisions")[0], [])
        write(log, 1)
        LogFile(tmp_path / "requests/log").write("a line")
    finally:
        os.umask(before)
    assert modes(tmp_path / "log") == modes(log.journal) == modes(tmp_path / "requests") == PRIVATE


def test_a_released_log_becomes_private_when_it_is_served(tmp_path):
    with tarfile.open(ARCHIVES / "version-1.tar.xz") as file:
        file.extractall(tmp_path, [one for one in file if "log" in Path(one.name).parts[:1]], filter="data")
    assert (False, 0o644) in modes(tmp_path / "log")
    before = stored(DecisionLog.open(str(tmp_path / "log")))
    assert stored(DecisionLog.create(str(tmp_path / "log"), {})) == before != []
    for name in ("requests", "requests.1"):
        (tmp_path / "log" / name).touch(0o644)
    LogFile(tmp_path / "log/requests")
    assert modes(tmp_path / "log") == PRIVATE
