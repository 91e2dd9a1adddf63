"""The join gives the same cases however a log's entries fell into files, and holds few of them in memory."""

import random
import tracemalloc
from datetime import UTC, datetime, timedelta

import pytest

from branchwise.formats.decision_log import DecisionLog, LogEntry, dump_line
from branchwise.formats.journal import JournalWriter
from branchwise_pipelines.decision_log.join import LogReader, Window
from branchwise_pipelines.decision_log.outcomes import MAX_EXAMPLES, NO_DECISION, OutcomeCounts
from logged import START, decision, outcome, write_log
from toy_task import COLOURS


@pytest.mark.parametrize("seed", range(5))
def test_late_repeated_journalled_and_erased_entries_each_count_once_or_not_at_all(tmp_path, seed):
    rng = random.Random(seed)
    decisions = [decision(f"state {number}", seconds=number) for number in range(60)]
    stored, journalled, unsampled = decisions[:40], decisions[40:50], decisions[50:]
    told = [
        outcome(each, label=label) for each in decisions for label in rng.sample(COLOURS, rng.randrange(3))
    ]
    latest = {each.request_id: each.label for each in told}
    erased = {each.request_id for each in rng.sample(decisions, 10)}
    log = DecisionLog.create(str(tmp_path), {})
    log.append("erased", (dump_line(LogEntry(request_id=request_id)) for request_id in erased))
    for kind, entries in (("outcomes", told), ("decisions", stored + rng.sample(stored, 10))):
        for entry in rng.sample(entries, len(entries)):
            log.append(kind, [dump_line(entry)])
    journal = JournalWriter(log.journal)
    for entry in journalled:
        journal.append(dump_line(entry))
    journal.close()

    since = datetime.fromtimestamp(START + 5, UTC)
    reader, counts = LogReader(log, Window(since, since + timedelta(seconds=50))), OutcomeCounts()
    log.append("outcomes", [dump_line(outcome(stored[9], label="red", revision=1))])  # after it was listed
    found = [
        (case.decision.request_id, case.known["colour"].label if case.known else None)
        for case in reader.join(counts)
    ]
    kept = [each.request_id for each in stored[5:] + journalled if each.request_id not in erased]
    assert sorted(found) == [(request_id, latest.get(request_id)) for request_id in kept]
    orphans = {each.request_id for each in unsampled[:5]} - erased
    assert counts.unmatched[NO_DECISION].total() == sum(each.request_id in orphans for each in told)
    assert counts.fates.total() == sum(each.request_id in {*kept, *orphans} for each in told)

    only_settled = OutcomeCounts()
    cases = list(reader.join(only_settled, needs_outcome=True))
    assert (len(cases), only_settled.summary()) == (len(latest.keys() & kept), counts.summary())


def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch):
    # Or the peak would depend on how many threads happen to hold a file's buffers at once.
    monkeypatch.setattr("branchwise_pipelines.decision_log.join.FILES_AT_ONCE", 1)

    def measure_peak(count):
        decisions = [decision(seconds=number) for number in range(2 * count)]
        told = [outcome(each, label="red") for each in decisions]
        batches = (told[start : start + 50] for start in range(0, len(told), 50))
        reader, counts = (
            LogReader(write_log(tmp_path / str(count), decisions[:count], *batches)),
            OutcomeCounts(),
        )
        tracemalloc.start()
        try:
            assert sum(1 for _ in reader.join(counts)) == counts.fates["unmatched"] == count
            assert len(counts.examples) == MAX_EXAMPLES
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # An outcome alone takes over 500 bytes.
    assert measure_peak(5000) - measure_peak(1600) < 200 * (5000 - 1600)
