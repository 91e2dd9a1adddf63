"""What a column's name suggests that it holds."""

import re

LABEL = {"label", "labels", "target", "class", "gold", "answer", "y"}
ORDERED = {"rating", "stars", "score", "priority", "severity", "urgency", "level", "grade", "satisfaction"}
UNORDERED = {"label", "class", "category", "topic", "intent", "team", "type", "code", "queue", "department"}
TEXT = {
    "text",
    "body",
    "message",
    "content",
    "description",
    "review",
    "comment",
    "sentence",
    "subject",
    "title",
}
RATER = {"rater", "annotator"}
SPLIT_NAMES = {
    "train": "train",
    "test": "test",
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
}
# Known when the text arrives, or about who handled it: nobody needs a model for these.
CONTEXT = {
    *("split", "source", "channel", "language", "lang", "locale", "country", "region", "city", "currency"),
    *("agent", "assignee", "rater", "annotator", "author", "user", "name", "email", "url", "phone"),
    *("date", "time", "timestamp", "created", "updated", "year", "month", "day", "version"),
}
# Written after the decision, so a model that read them would be reading the answer.
AFTERWARDS = {
    "resolution",
    "reply",
    "response",
    "explanation",
    "rationale",
    "reason",
    "solution",
    "close",
    "closing",
    "closure",
}


def words_in(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_id(name: str) -> bool:
    words = words_in(name)
    return bool(words) and (words[-1] in ("id", "uid", "uuid", "qid") or words[0] == "id")
