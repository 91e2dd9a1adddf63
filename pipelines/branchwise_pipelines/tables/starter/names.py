"""What a column's name, or its values, suggest that it holds."""

import re
from collections.abc import Sequence

from branchwise.rows.columns import is_id, split_words
from branchwise.rows.values import TRUTH


def _words(listed: str) -> set[str]:
    return set(listed.split())


LABEL = _words("label target class gold answer y annotation")
TAGS = _words("labels tags")
ORDERED = _words("rating stars score priority severity urgency level grade satisfaction")
UNORDERED = _words("label class category topic intent team type code queue department")
RATINGS = _words("ratings scores grades levels sentiment polarity nps")
# What people usually read from a text, and seldom know before it.
READINGS = (ORDERED | UNORDERED | RATINGS | _words("emotion tone action issue")) - {"type", "code", "level"}
COUNTS = _words("count counts cnt quantity qty total")
BEFORE_A_COUNT = _words("n num number nb times")
SERIALS = _words("number no nr num ref reference serial code")
TEXT = _words("text body message content description review comment sentence subject title summary")
RATER = _words("rater annotator")
# Where labelling tools keep what a person answered, and what a model proposed.
ANSWERS = _words("annotations responses")
SUGGESTIONS = _words("prediction predictions predicted pred suggestion suggestions suggested drafts")
_MACHINES = _words("model auto machine ai llm gpt")
PEOPLE = RATER | _words(
    "agent assignee author user users username reporter creator watcher watchers owner requester reviewer "
    "labeler labeller worker judge editor manager approver submitter sender recipient participants by email"
)
_PERSONS = PEOPLE | _words("customer client patient passenger employee person contact applicant student")
_NAMES = _words("surname firstname lastname fullname")
_BEFORE_A_NAME = _words("first last full given family middle")
_TITLED = re.compile(r"\b(mr|mrs|ms|miss|dr)\b|^[^\W\d]+, [^\W\d]")
IDS = _words("id ids uid uuid guid qid key hash idx index url link phone")
_DATES = _words("date time datetime timestamp at created updated year month week day")
# Known when the text arrives, or about how it was handled: nobody needs a model for these.
CONTEXT = (
    PEOPLE
    | _DATES
    | _words(
        "split source channel language lang locale country region city currency name version url phone meta "
        "metadata config project sprint parent votes total count estimate spent environment attachment "
        "file upload ratio"
    )
)
ORIGINS = _words("channel source split name")
PROGRESS = _words("status resolution")
_STAGES = {
    *_words("new open pending done closed resolved completed submitted discarded draft validated default"),
    *("to do", "in progress", "in review"),
}
# Written after the decision, so a model that read them would be reading the answer.
AFTERWARDS = _words(
    "resolution reply response explanation rationale reason solution close closing closure comments"
)
# Likewise, among amounts and dates: when and how a case was handled, or labelled.
HANDLING = _words(
    "resolved closed solved completed finished updated modified answered handled annotation annotations "
    "annotated labeled labelled confidence agreement"
)

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = re.compile(
    rf"\d{{1,4}}[-/.]\d{{1,2}}[-/.]\d{{1,4}}\b|\d{{4}}-\d\d-\d\d|\d\d?[-/. ]+{_MONTH}[-/., ]+\d{{2,4}}\b"
    rf"|{_MONTH}\.? \d\d?,? \d{{4}}|1\d{{9}}(\d{{3}})?(\.\d+)?$",
    re.IGNORECASE,
)
_ADDRESS_OR_ID = re.compile(r"[^\s@]+@[^\s@]+\.\w+|[\da-f]{8}(-?[\da-f]{4}){2}[-\da-f]*")


def is_suggestion(name: str) -> bool:
    words = split_words(name)
    is_a_machines = not _MACHINES.isdisjoint(words[:-1]) and words[-1] in LABEL | TAGS | UNORDERED
    return is_a_machines or not SUGGESTIONS.isdisjoint(words)


def names_people_ids_or_dates(name: str) -> bool:
    """Whether a column is named for those, judged by its last word so that `user_intent` is an intent."""
    words = [word for word in split_words(name) if not word.isdigit()]
    return is_id(name) or name.startswith("_") or not (PEOPLE | IDS | _DATES).isdisjoint(words[-1:])


def are_people(name: str, values: Sequence[str]) -> bool:
    """Whether a column says who someone is. `is_customer` and `num_users` do not."""
    *start, last = ["", *split_words(name)]
    if last == "name" and len(start) == 1:
        return sum(bool(_TITLED.search(value)) for value in values) > len(values) / 2
    if last == "name":
        return start[-1] in _PERSONS | _BEFORE_A_NAME
    is_a_fact = set(values) <= set(TRUTH) or not (COUNTS | BEFORE_A_COUNT).isdisjoint(start)
    return last in _NAMES or (last in _PERSONS and not is_a_fact)


def is_progress(name: str, values: set[str]) -> bool:
    """Whether a column holds the stages of a workflow, as a marital status does not."""
    return not {"status", "state"}.isdisjoint(split_words(name)) and len(values & _STAGES) > 1


def are_bookkeeping(values: set[str]) -> bool:
    """Whether the values are dates, addresses, ids, or the stages of a workflow."""
    return values <= _STAGES or all(DATE.match(value) or _ADDRESS_OR_ID.fullmatch(value) for value in values)
