"""One row per rater: the rows about one item become one record with a soft target."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from branchwise.contract.records import LabelledQuestion, Record
from branchwise_pipelines.ingest.entries import Entry, stored_fields
from branchwise_pipelines.source import Source


def merge_ratings(entries: Iterable[Entry], sources: Sequence[Source]) -> Iterator[Entry]:
    """An item takes the place, and the other fields, of its first row. The rest are marked as merged."""
    ordered = sorted(entries, key=lambda entry: (entry["file_index"], entry["line"]))
    items: dict[int, list[Entry]] = defaultdict(list)
    for entry in ordered:
        if entry["fate"] == "kept":
            items[entry["item"]].append(entry)
    for entry in ordered:
        if entry["fate"] != "kept":
            yield entry
        elif (ratings := items[entry["item"]])[0] is entry:
            tokens = max(rating["tokens"] for rating in ratings)
            yield entry | {"tokens": tokens} | stored_fields(_merged(ratings), sources[entry["source"]])
        else:
            yield entry | {"fate": "merged", "split": None, "record": None}


def _merged(ratings: Sequence[Entry]) -> Record:
    """Each rater has one vote on each question, however many options they marked."""
    records = [Record.model_validate_json(rating["record"]) for rating in ratings]
    questions: dict[str, LabelledQuestion] = {}
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for record in records:
        for name, question in record.questions.items():
            questions.setdefault(name, question)
            votes[name].update(dict(zip(question.outcomes, question.distribution(), strict=True)))
    for name, question in questions.items():
        question.label, question.target = None, dict(+votes[name]) or None
    return records[0].model_copy(update={"questions": questions})
