"""What became of the rows: counted by workers, added up by the driver, and written in the manifest."""

import json
import logging
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from heapq import nsmallest
from itertools import accumulate, islice
from typing import Any

from branchwise.contract.redaction import Redactor
from branchwise.contract.requests import MAX_OPTIONS
from branchwise.errors import InputError
from branchwise.formats.dataset import SPLITS, DatasetManifest, SourceSummary
from branchwise.rows.values import Observations
from branchwise_pipelines.ingest.entries import RowEntry
from branchwise_pipelines.ingest.options import open_questions
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.tables.mapping.observations import find_errors, find_warnings

# Labelled records may each have options of their own, and the driver's memory must not grow with them.
MAX_LABELS = 50_000
MAX_UNLABELLED = 20_000
# Kept entries are counted in groups by these. Their lengths are counted apart, or the groups would be tiny.
KEPT_COLUMNS = ["source", "split", "shortened", "is_taught", "labels"]
_PERCENTILES = {"min": 0.0, "median": 0.5, "p95": 0.95, "max": 1.0}
_EXAMPLES = 3
_MAX_REVIEW_FAULTS = 20

logger = logging.getLogger(__name__)


@dataclass
class RowCounts:
    """Counts of the rows' fates, splits, lengths and labels, with each source's observations."""

    fates: Counter[tuple[int, str]] = field(default_factory=Counter)
    splits: Counter[int] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)
    labels: Counter[tuple[str, str, int, str]] | None = field(default_factory=Counter)
    tasks: set[str] = field(default_factory=set)
    questions: set[str] = field(default_factory=set)
    observations: dict[int, Observations] = field(default_factory=lambda: defaultdict(set))
    first_rejects: dict[int, list[tuple[int, int, str]]] = field(default_factory=dict)
    reviewed: set[int] = field(default_factory=set)
    review_faults: set[str] = field(default_factory=set)
    has_taught: bool = False
    erased: int = 0
    unlabelled: dict[int, str] = field(default_factory=dict)
    """The states of rows with no label, as JSON, by their hashes. The lowest hashes make a random sample."""

    def count(self, entries: Iterable[RowEntry]) -> None:
        for entry in entries:
            self.erased += bool(entry.get("is_erased"))
            if entry["observations"]:
                self.observations[entry["source"]].update(map(tuple, json.loads(entry["observations"])))
            if entry.get("reviewed") is not None:
                self.reviewed.add(entry["reviewed"])
            if entry.get("review_fault"):
                self.review_faults.add(entry["review_fault"])
            if entry["fate"] == "kept":
                self.count_kept(entry)
                self.lengths[entry["tokens"]] += 1
                continue
            self.fates[entry["source"], entry["fate"]] += 1
            if entry.get("unlabelled"):
                self.unlabelled.setdefault(entry["overlap_hash"], entry["unlabelled"])
            elif entry["fate"] == "rejected":
                self._remember(entry["source"], [(entry["file_index"], entry["line"], describe_drop(entry))])

    def count_kept(self, entry: RowEntry, times: int = 1) -> None:
        assert self.labels is not None
        self.has_taught |= entry["is_taught"]
        self.fates[entry["source"], "kept"] += times
        self.fates[entry["source"], "shortened"] += times * entry["shortened"]
        self.splits[entry["split"]] += times
        for task, question, label in json.loads(entry["labels"]):
            self.labels[task, question, entry["split"], label] += times
            self.tasks.add(task)
            self.questions.add(question)

    def add(self, other: "RowCounts") -> None:
        self.fates.update(other.fates)
        self.splits.update(other.splits)
        self.lengths.update(other.lengths)
        self.tasks |= other.tasks
        self.questions |= other.questions
        self.erased += other.erased
        self.reviewed |= other.reviewed
        self.review_faults |= other.review_faults
        self.has_taught |= other.has_taught
        if other.unlabelled:
            self.unlabelled = dict(nsmallest(MAX_UNLABELLED, (other.unlabelled | self.unlabelled).items()))
        if self.labels is not None:
            self.labels.update(other.labels)
            if len(self.labels) > MAX_LABELS:
                self.labels = None
        for source, observations in other.observations.items():
            self.observations[source] |= observations
        for source, rejects in other.first_rejects.items():
            self._remember(source, rejects)

    def _remember(self, source: int, rejects: list[tuple[int, int, str]]) -> None:
        self.first_rejects[source] = sorted(self.first_rejects.get(source, []) + rejects)[:_EXAMPLES]

    def count_rows(self, source: int) -> int:
        return sum(
            count for (number, fate), count in self.fates.items() if number == source and fate != "shortened"
        )

    def check_rejects(self, recipe: Recipe) -> None:
        """Refuses too many bad rows source by source, so a large clean one cannot hide a broken one."""
        for number, source in enumerate(recipe.sources):
            rejected = self.fates[number, "rejected"]
            rows = self.count_rows(number) - self.fates[number, "filtered"]
            if rejected and rejected / rows > recipe.tolerated_rejects:
                examples = "".join(f"\n  {text}" for *_, text in self.first_rejects[number])
                raise InputError(
                    f"{rejected:,} of the {rows:,} rows of sources.{number} ({recipe.name_task(source)}) are "
                    f"bad, and `tolerated_rejects` is {recipe.tolerated_rejects:g}. Mend them, or raise it."
                    f"{examples}"
                )

    def warn(self) -> None:
        if self.erased:
            logger.warning("Warning: records of erased requests are left out: %s.", f"{self.erased:,}")
        for number, observations in sorted(self.observations.items()):
            for caution in islice(find_warnings(observations), _EXAMPLES):
                logger.warning("Warning: in sources.%d, %s", number, caution)

    def check_usable(self, recipe: Recipe) -> None:
        """Refuses faulty review answers, a column that may have been misread, and data with no rows left."""
        if faults := sorted(self.review_faults):
            examples = "".join(f"\n  {fault}" for fault in faults[:_MAX_REVIEW_FAULTS])
            raise InputError(f"Mend {len(faults):,} of the review sheets' answers:{examples}")
        for number, source in enumerate(recipe.sources):
            if self.count_rows(number) and (
                doubt := next(find_errors(source, self.observations[number]), None)
            ):
                raise InputError(f"sources.{number}: {doubt}")
        if not self.splits:
            why = ", ".join(f"{count:,} {fate}" for (_, fate), count in sorted(self.fates.items()))
            raise InputError(
                f"There are no rows to use ({why or 'none was found'}). Check `files` and `where`."
            )

    def manifest(self, fingerprint: str, given: Recipe, resolved: Recipe) -> DatasetManifest:
        sources = []
        redactor = Redactor(given.redact)
        for number, (source, listed) in enumerate(zip(given.sources, resolved.sources, strict=True)):
            counts = {fate: count for (index, fate), count in self.fates.items() if index == number}
            options = {
                name: list(redactor.content(listed.questions[name].criteria))
                for name in open_questions(source)
            }
            rows = self.count_rows(number)
            sources.append(SourceSummary(task=given.name_task(source), rows=rows, options=options, **counts))
        return DatasetManifest(
            fingerprint=fingerprint,
            counts={split: self.splits[position] for position, split in enumerate(SPLITS)},
            sources=sources,
            tokens=self._token_lengths(),
            labels=self._balance(),
            reviewed=sorted(self.reviewed),
            unlabelled=len(self.unlabelled),
        )

    def _token_lengths(self) -> dict[str, int]:
        lengths = sorted(self.lengths)
        seen = list(accumulate(self.lengths[length] for length in lengths))
        spread = {name: lengths[bisect_left(seen, share * seen[-1])] for name, share in _PERCENTILES.items()}
        return spread | {"total": sum(length * count for length, count in self.lengths.items())}

    def _balance(self) -> dict[str, Any]:
        balance: dict[str, Any] = {}
        for (task, question, split, label), count in sorted((self.labels or {}).items()):
            by_split = balance.setdefault(task, {}).setdefault(question, {})
            by_split.setdefault(SPLITS[split], {})[label] = count
        for questions in balance.values():
            for name, splits in list(questions.items()):
                if max(map(len, splits.values())) > MAX_OPTIONS:
                    del questions[name]
        return balance


def describe_drop(entry: RowEntry) -> str:
    return f"{entry['file']}, line {entry['line']}: {entry['reason']}"
