"""Formats that are neither tables nor JSON: fastText's, Rasa's, and a file that is one text."""

import re
from collections.abc import Iterator
from typing import Any

from branchwise.contract.json import MAX_BODY_BYTES
from branchwise.errors import InputError
from branchwise.formats.yaml import parse_yaml
from branchwise.rows.row import Row, Wanted
from branchwise.rows.source import Layout
from branchwise_pipelines.tables.files import DataFile

# People and fastText's own scripts put commas between the labels, and before the text.
FASTTEXT_LABEL = re.compile(
    r"(?<![^\s\ufeff,;])__label__(\S+?)(?:[,;](?=__label__)|[,;:]?(?!\S)(?: [,;](?!\S))?)"
)
# Rasa marks an entity as [Paris](city), [Paris]{"entity": "city"} or [Paris][{...}, {...}].
_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]*\)|\{[^{}]*\}|\[\{[^\[\]]*\}\])")


def fasttext_rows(file: DataFile, layout: Layout, wanted: Wanted) -> Iterator[Row]:
    """Yields rows with a `text`, and a `label` that is a list if the line has any."""
    with file.text(layout.encoding) as lines:
        for number, line in enumerate(lines, start=1):
            if line.strip():
                text = FASTTEXT_LABEL.sub("", line).removeprefix("\ufeff").strip()
                yield Row(number, {"text": text, "label": FASTTEXT_LABEL.findall(line) or None})


def text_rows(file: DataFile, layout: Layout, wanted: Wanted) -> Iterator[Row]:
    """Yields the file as one row, with the names of its folders as its `label` and `subfolder`."""
    try:
        with file.text(layout.encoding) as stream:
            text = stream.read(MAX_BODY_BYTES + 1)
    except InputError as error:
        yield Row(1, {}, str(error))
        return
    if len(text) > MAX_BODY_BYTES:
        yield Row(1, {}, f"the file has over {MAX_BODY_BYTES:,} characters. Shorten or remove it.")
        return
    label, subfolder, *_ = *file.classes, None, None
    yield Row(1, {"text": text.strip(), "label": label, "subfolder": subfolder})


def _examples(examples: Any) -> list[Any]:
    if isinstance(examples, list):
        return [example.get("text") if isinstance(example, dict) else example for example in examples]
    return [line.strip().removeprefix("-") for line in str(examples or "").split("\n") if line.strip()]


def rasa_rows(file: DataFile, layout: Layout, wanted: Wanted) -> Iterator[Row]:
    """Yields a `text` and an `intent` for each example, from 1. Synonyms, lookups and stories are none."""
    with file.text(layout.encoding) as text:
        document = parse_yaml(text.read(), file.name)
    blocks = document.get("nlu") if isinstance(document, dict) else None
    if not blocks:
        return
    if not (isinstance(blocks, list) and all(isinstance(block, dict) for block in blocks)):
        raise InputError(f"{file.name}: `nlu` is not a list of intents with their examples.")
    pairs = (
        (block, example)
        for block in blocks
        if "intent" in block
        for example in _examples(block.get("examples"))
    )
    for number, (block, example) in enumerate(pairs, start=1):
        yield Row(number, {"text": _ENTITY.sub(r"\1", str(example or "")).strip(), "intent": block["intent"]})
