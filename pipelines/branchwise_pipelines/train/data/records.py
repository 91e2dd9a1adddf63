"""The records that a run may train on, and the steps that draw them."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow
import pyarrow.compute

from branchwise.artifacts.dataset import Dataset
from branchwise.contract.records import Record
from branchwise.errors import InputError
from branchwise.formats.dataset import SPLITS, load_record, load_record_fields
from branchwise.model.rendering import Renderer
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.train.data.augment import list_rewordings
from branchwise_pipelines.train.data.batches import Example, make_examples
from branchwise_pipelines.train.data.schedule import Step, every_row_in_turn, row_order, steps, with_replay

# An exact fit encodes each of them, at some hundreds a second.
MAX_REPLAYED_AT_ONCE = 20_000
# An exact fit holds one shard's vectors and features in memory, which takes 1 to 2 GB.
MAX_SHARD_ROWS = 32_000
MAX_SHARD_CHARACTERS = 16_000_000
MIN_SHARD_ROWS = 6000
# A larger group is spread over the shards, since a shard of a few groups is no sample of all the rows.
MAX_GROUP_SHARE_OF_SHARD = 0.1
_ALL_BUT_THE_RECORD = ["source", "state_hash", "file", "tokens"]


def epoch_size(recipe: Recipe, num_new: int) -> int:
    """Returns the rows in an epoch: one pass over the new records, and what is replayed between them."""
    return math.ceil(num_new / (1 - recipe.replay))


class TrainingRecords:
    """The records to train on, by row: the data set's train split, then any replayed ones."""

    def __init__(
        self, recipe: Recipe, dataset: Dataset, replayed: Sequence[Dataset], exact: Collection[int] = ()
    ) -> None:
        """`exact` are the positions of the stages that are fitted in one step."""
        self._exact = exact
        self._recipe = recipe
        counts = dataset.manifest().counts
        self._dataset = dataset
        # Exact fits read each record once, so they need not hold them all.
        is_streamed = (
            counts["train"] > MAX_SHARD_ROWS and len(exact) == len(recipe.train.stages) and not replayed
        )
        self._new = dataset.table("train", _ALL_BUT_THE_RECORD if is_streamed else None)
        self._table = self._new
        self._validation = dataset.table("validation") if counts["validation"] else None
        if replayed:
            old = pyarrow.concat_tables(earlier.table("train") for earlier in replayed)
            for split in SPLITS:
                if split == "train" or not counts[split]:
                    continue
                held_out = dataset.table(split, ["state_hash"])["state_hash"]
                is_held_out = pyarrow.compute.is_in(old["state_hash"], held_out.combine_chunks())
                old = old.filter(pyarrow.compute.invert(is_held_out))
            if not len(old):
                raise InputError(
                    "Nothing can be replayed: this recipe holds out every old state. Set replay=0."
                )
            self._table = pyarrow.concat_tables([self._new, old])

    def check_serves_every_stage(self) -> None:
        """Refuses a stage that no record suits, since it would quietly be plain cross-entropy."""

        def mentioning(text: str) -> Iterator[Record]:
            """Yields the records whose JSON has the text anywhere, even in the state."""
            lines = self._table["record"]
            for line in lines.filter(pyarrow.compute.match_substring(lines, text)):
                yield load_record(line.as_py())

        for stage in self._recipe.train.stages:
            questions = (
                question for record in mentioning('"feedback":{') for question in record.questions.values()
            )
            if stage.objective == "feedback" and not any(question.feedback for question in questions):
                raise InputError("`objective: feedback` needs questions with `feedback`, and none has any.")
            conversations = (record.conversation for record in mentioning('"conversation":true'))
            if stage.td_lambda < 1 and not any(conversations):
                raise InputError("`td_lambda` needs conversations. Set the source's `conversation: true`.")

    def steps(self) -> Iterator[Step]:
        size = epoch_size(self._recipe, len(self._new))
        for step in steps(self._recipe.train, size, self._order(), len(self._validation or ()), self._exact):
            # From the middle of an epoch, it would take some rows twice and others never.
            yield (
                replace(step, rows=list(islice(self._order(), size)))
                if step.is_exact and step.number > 1
                else step
            )

    def _order(self) -> Iterator[int]:
        recipe = self._recipe
        num_new = len(self._new)
        order = row_order(self._new["source"].to_numpy(), recipe.sources, recipe.seed)
        if num_old := len(self._table) - num_new:
            old = (num_new + row for row in every_row_in_turn(num_old, recipe.seed, num_new))
            order = with_replay(order, old, recipe.replay)
        return order

    def split_shards(self, rows: Sequence[int]) -> list[list[int]]:
        """Deals the rows at random into as few shards as an exact fit can hold.

        A group stays in one shard, so that no head answers held-out rows of a group that it has trained on.
        """
        sample = self.records(rows[:100])
        characters = len(rows) * sum(len(str(record.prefixes())) for record in sample) // len(sample)
        by_length = min(math.ceil(characters / MAX_SHARD_CHARACTERS), len(rows) // MIN_SHARD_ROWS)
        count = max(math.ceil(len(rows) / MAX_SHARD_ROWS), by_length)
        if count == 1:
            return [sorted(rows)]
        shuffled = np.random.default_rng(self._recipe.seed).permutation(sorted(rows))
        firsts = self._find_group_starts(shuffled.tolist(), MAX_GROUP_SHARE_OF_SHARD * len(rows) / count)
        bounds = [part[0] for part in np.array_split(np.sort(firsts), count)]
        shards = np.searchsorted(bounds, firsts, side="right") - 1
        return [sorted(shuffled[shards == number].tolist()) for number in range(count)]

    def _find_group_starts(self, rows: Sequence[int], max_size: float) -> list[int]:
        """Returns for each row the position of its group's first, or its own if that group is too large."""
        groups: dict[int, str] = {}
        in_order = sorted(rows)
        for start in range(0, len(rows), MAX_SHARD_ROWS):
            part = in_order[start : start + MAX_SHARD_ROWS]
            for row, text in zip(part, self._read_texts(part), strict=True):
                if '"group"' in text and (group := load_record_fields(text).get("group")) is not None:
                    groups[row] = str(group)
        sizes = Counter(groups.values())
        starts: dict[str, int] = {}
        return [
            starts.setdefault(groups[row], position)
            if row in groups and sizes[groups[row]] <= max_size
            else position
            for position, row in enumerate(rows)
        ]

    def times_drawn(self, step: Step) -> Mapping[int, float]:
        """Returns how often each row counts in the step.

        An exact fit spreads the replayed share over all old rows, so that no rare answer is left out.
        """
        times = Counter(step.rows)
        num_new = len(self._new)
        num_old = len(self._table) - num_new
        drawn = sum(count for row, count in times.items() if row >= num_new)
        if not (step.is_exact and drawn):
            return times
        spread = min(num_old, max(drawn, MAX_REPLAYED_AT_ONCE))
        old = islice(every_row_in_turn(num_old, self._recipe.seed, num_new), spread)
        new: dict[int, float] = {row: count for row, count in times.items() if row < num_new}
        return new | {num_new + row: drawn / spread for row in old}

    def anchored(self, rows: Iterable[int]) -> set[int]:
        """Returns those of the rows that come from a source with `anchor`."""
        sources = self._recipe.sources
        if not any(source.anchor for source in sources):
            return set()
        return {
            row for row in rows if row < len(self._new) and sources[self._new["source"][row].as_py()].anchor
        }

    def records(self, rows: Iterable[int]) -> list[Record]:
        return list(map(load_record, self._read_texts(list(rows))))

    def read_in_turn(self, rows: Sequence[int], size: int) -> Iterator[tuple[Sequence[int], list[Record]]]:
        """Yields that many of the rows at a time, with their records."""
        texts = self._read_texts(rows)
        for start in range(0, len(rows), size):
            yield rows[start : start + size], list(map(load_record, texts[start : start + size]))

    def _read_texts(self, rows: Sequence[int]) -> list[str]:
        if "record" not in self._table.column_names:
            return self._dataset.take("train", rows)
        column = self._table["record"]
        return [column[row].as_py() for row in rows]

    def examples(self, step: Step, renderer: Renderer) -> list[Example]:
        recipe = self._recipe
        return make_examples(self.records(step.rows), step, renderer, recipe.seed, list_rewordings(recipe))

    def place(self, row: int) -> str:
        return f"{self._table['file'][row]}, line {self._table['line'][row]}"

    def state_hashes(self, rows: Iterable[int]) -> list[int]:
        return self._table["state_hash"].take(sorted(rows)).to_pylist()

    def longest_row(self) -> int:
        return int(self._table["tokens"].to_numpy().argmax())

    def sample(self, seen: set[int], size: int | None = None) -> tuple[list[Record], bool]:
        """Returns records to judge the model on, and whether they are held out from it and from `seen`."""
        size = size or self._recipe.train.validation_records
        table = self._validation
        hashes = [] if table is None else table["state_hash"].to_pylist()
        if rows := [row for row, state in enumerate(hashes) if state not in seen]:
            assert table is not None
            return list(map(load_record, table["record"].take(self._draw(rows, size)).to_pylist())), True
        return self.training_sample(size), False

    def training_sample(self, size: int) -> list[Record]:
        return self.records(self._draw(range(len(self._new)), size))

    def _draw(self, rows: Sequence[int], size: int) -> list[int]:
        return list(np.random.default_rng(self._recipe.seed).permutation(rows)[:size].tolist())
