"""The pass of a model that was trained from a recipe: its champion trains on new outcomes and reviews.

The champion's held-out records stay held out, so a question is calibrated and judged again even if it has
no new labels.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.contract.hashing import content_key, stable_hash
from branchwise.contract.json import load_json
from branchwise.contract.records import Record
from branchwise.errors import InputError
from branchwise.formats.dataset import SPLITS, Split
from branchwise.formats.decision_log import LOG_FORMAT, DecisionLog, Received, read_lines
from branchwise.formats.erasures import LIVE_TASK
from branchwise.lifecycle.records import HELD_OUT, STORED_RECORDS, find_dataset
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.family import get_traits
from branchwise_pipelines.decision_log.join import is_version_of
from branchwise_pipelines.decision_log.source import ONLY_TRAINS, LoggedDecisions
from branchwise_pipelines.ingest.reviews import Review, check_columns, read_reviews
from branchwise_pipelines.ingest.splits import draw_split, reviewed_shares
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.stored import read_trained_recipe
from branchwise_pipelines.recipe.teaching import ReviewSheet
from branchwise_pipelines.recipe.training import Train
from branchwise_pipelines.retrain.folder import Memory

MAX_LOGGED = 100_000
SHARES: dict[Split, float] = {"test": 0.1, "calibration": 0.15, "validation": 0.2}
# It comes out of `train`, so that a promise moves no row from one held-out split to another.
SHARE_FOR_PROMISES = 0.15
REPLAY = 0.2


class News(NamedTuple):
    """What there is to learn from."""

    records: list[tuple[Split, Record]]
    """A later one overrules an earlier one's answer to the same question about the same state."""
    new: int
    """How many of the answers no earlier pass has read."""
    reviewed: list[int]
    """A hash of each answer in the sheets."""
    has_held_out: bool
    """Whether the champion has calibration records for every question. A cross-validated one has none."""


def _list_answered_since(log: DecisionLog, since: datetime | None) -> set[str]:
    lines = (line for file in log.files("outcomes", since) for _, line in read_lines(file))
    outcomes = (LOG_FORMAT.loads(Received, line) for line in lines)
    return {outcome.request_id for outcome in outcomes if not since or outcome.time > since}


def _choose_split(record: Record, shares: dict[Split, float], has_promises: bool) -> Split:
    split = draw_split(record, shares)
    is_spare = (
        has_promises
        and shares
        and draw_split(record, {"calibration": sum(shares.values()) + SHARE_FOR_PROMISES})
    )
    return "calibration" if split == "train" and is_spare == "calibration" else split


def _read_log(
    champion: ResolvedModel, log: DecisionLog, since: datetime | None
) -> Iterator[tuple[Record, bool, int]]:
    """Yields each record, whether it only trains, and how many of its answers are new."""
    model_name = champion.manifest.name
    answered = _list_answered_since(log, since)
    decisions = LoggedDecisions(str(log.root), log, start_from=champion.uri, model_name=model_name)
    for case, fields in decisions.list_cases():
        # Its own answers would teach it nothing but its own mistakes.
        questions = {
            name: question
            for name, question in fields["questions"].items()
            if not is_version_of(question.get("taught_by", ""), model_name)
        }
        if questions:
            is_recent = not since or case.decision.time > since
            new = len(questions) if is_recent else len(case.known) * (case.decision.request_id in answered)
            yield (
                Record.model_validate(fields | {"questions": questions, "task": LIVE_TASK}),
                fields[ONLY_TRAINS],
                new,
            )


def _read_sheets(champion: ResolvedModel, sheets: Sequence[str]) -> dict[int, Review]:
    recipe = read_trained_recipe(champion.checkpoint) or Recipe.model_construct(name="", sources=[])
    reviews = read_reviews(
        recipe.model_copy(update={"reviewed": [ReviewSheet(file=file) for file in sheets]})
    )
    check_columns(reviews, champion.questions.by_id)
    return reviews


def _answer_sheet(champion: ResolvedModel, key: int, review: Review, known: Record | None) -> Record:
    """Returns the row's record. Its state is a known one, or the sheet's own if that is unchanged."""
    states = [known.state] if known else [review.shown]
    with suppress(InputError):
        states.append(load_json(review.shown))
    asked = {
        name: question.model_dump() | {"taught_by": "review"}
        for name, question in champion.questions.by_id.items()
    }
    renames = {trained.id: trained.renamed for trained in champion.manifest.spec.questions or ()}
    for state in filter(lambda state: isinstance(state, str | list | dict), states):
        record = Record.model_validate({"state": state, "questions": asked, "task": LIVE_TASK})
        if record.state_hash() == key:
            review.apply(record, renames)
            answers = {name: question for name, question in record.questions.items() if question.is_labelled}
            return (known or record).model_copy(update={"questions": answers})
    raise InputError(
        f"{review.place}: its text was shortened or changed, and neither the log nor the champion's data has "
        "it. Restore the text, or leave the row's answers empty."
    )


def gather(champion: ResolvedModel, log: DecisionLog | None, sheets: Sequence[str], memory: Memory) -> News:
    position = champion.manifest.lineage.read
    since = max(filter(None, [memory.until, position.until if position else None]), default=None)
    has_promises = bool(champion.manifest.promises)
    found = find_dataset(champion.manifest.lineage.dataset)
    dataset = found.download() if found else None
    records = [
        (split, record) for split in HELD_OUT if dataset for record in dataset.sample(split, STORED_RECORDS)
    ]
    calibrated = {name for split, record in records if split == "calibration" for name in record.questions}
    has_held_out = calibrated >= champion.questions.by_id.keys()
    splits = {record.state_hash(): split for split, record in records}
    trained = champion.trained_states()

    def assign_split(record: Record, shares: dict[Split, float]) -> tuple[Split, Record]:
        key = record.state_hash()
        usual: Split = "train" if key in trained else _choose_split(record, shares, has_promises)
        return splits.setdefault(key, usual), record

    new = 0
    logged = []
    for record, only_trains, count in _read_log(champion, log, since) if log else ():
        logged.append((record, only_trains))
        new += count
        if len(logged) >= 2 * MAX_LOGGED:
            del logged[:MAX_LOGGED]
    for record, only_trains in sorted(logged[-MAX_LOGGED:], key=lambda pair: pair[1]):
        if not (only_trains and splits.get(record.state_hash(), "train") != "train"):
            records.append(assign_split(record, {} if only_trains else SHARES))

    reviews = _read_sheets(champion, sheets)
    earlier = (record for _, record in dataset.records("train")) if dataset and reviews else ()
    known = {
        key: record
        for record in (*earlier, *(record for _, record in records))
        if (key := record.state_hash()) in reviews
    }
    learned = (
        champion.checkpoint.reviewed_states() if champion.checkpoint and memory.reviewed is None else set()
    )
    read_before = set(memory.reviewed or ())
    hashes = []
    for key, review in reviews.items():
        record = _answer_sheet(champion, key, review, known.get(key))
        records.append(assign_split(record, reviewed_shares(review.part, record, SHARES)))
        answers = [stable_hash(f"{key} {name} {asked.label}") for name, asked in record.questions.items()]
        new += 0 if key in learned else len(set(answers) - read_before)
        hashes += answers
    return News(records, new, hashes, has_held_out)


def write_records(champion: ResolvedModel, news: News, folder: Path) -> tuple[dict[str, Any], Counter[Split]]:
    """Writes each split's file. Returns the recipe, and how many labelled questions each split has."""
    latest: dict[tuple[int, str], int] = {}
    for number, (_, record) in enumerate(news.records):
        for question in record.questions.values():
            key = record.state_hash(), content_key(question)
            if not (question.taught_by and key in latest):
                latest[key] = number
    counts: Counter[Split] = Counter()
    with ExitStack() as stack:
        files = {
            split: stack.enter_context((folder / f"{split}.jsonl").open("w", encoding="utf-8"))
            for split in SPLITS
        }
        for number, (split, record) in enumerate(news.records):
            kept = {
                name: question
                for name, question in record.questions.items()
                if latest[record.state_hash(), content_key(question)] == number
            }
            if kept:
                print(record.model_copy(update={"questions": kept}).as_json(), file=files[split])
                counts[split] += (
                    len(kept) if split == "train" else sum(question.is_labelled for question in kept.values())
                )
    manifest = champion.manifest
    has_only_heads = get_traits(manifest.spec).embeds_states or bool(manifest.spec.probes)
    train = {"tune": "head"} if has_only_heads else {"batch_size": 16, "epochs": 2}
    keeps_others = Train.model_validate(train).keeps_other_questions(manifest.spec, reads_their_rows=True)
    # Replay would change the heads that have no news, and with no held-out records nothing could judge those.
    can_judge = news.has_held_out or not has_only_heads
    recipe = {
        "start_from": champion.uri,
        "replay": REPLAY if manifest.lineage.dataset and can_judge and not keeps_others else 0,
        "sources": [{"files": {split: f"{split}.jsonl" for split in SPLITS}}],
        "train": train,
    }
    return recipe, counts
