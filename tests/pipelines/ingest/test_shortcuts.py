"""What ingest remembers from earlier rows changes no entry, count or chunk."""

import json
import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from branchwise.model.family import get_family
from branchwise.rows.lengths import TokenCounter, reads_word_by_word
from branchwise.rows.row import Row
from branchwise.rows.truncation import Truncator
from branchwise_pipelines.cluster import chunks
from branchwise_pipelines.ingest.blocks import write_block
from branchwise_pipelines.ingest.entries import EntryMaker, as_table
from branchwise_pipelines.ingest.options import resolve_here
from branchwise_pipelines.ingest.sources import list_inputs
from branchwise_pipelines.ingest.splits import find_shared
from branchwise_pipelines.ingest.summary import RowCounts
from branchwise_pipelines.recipe.model import describe_model
from branchwise_pipelines.tables.mapping.mapper import Mapper
from shown import make_recipe

PIECES = [
    "the",
    "Red",
    "box",
    "it's",
    "'s",
    "12",
    "7",
    "a@b.c",
    '"',
    "?!",
    "-",
    "",
    "",
    "",
    "caf\u00e9",
    "[MASK]",
    "\n",
]
QUESTIONS = {
    "kind": {"type": "choice", "instructions": "Which?", "label": "kind"},
    "size": {"type": "score", "criteria": ["small", "large"], "label": "size", "optional": True},
    "late": {"type": "noul", "instructions": "Is a@b.c late?", "label": "late", "optional": True},
}


def random_text(rng, longest=8):
    words = ("".join(rng.choices(PIECES, k=rng.choice([1, 1, 1, 2]))) for _ in range(rng.randint(1, longest)))
    return " ".join(words)


def random_row(rng):
    return {
        "text": rng.choice([random_text(rng), random_text(rng), random_text(rng, 90), "\ud800", {"a": 1}]),
        "kind": rng.choice(["a", "b", "B", "b", 1, 1.0, True, None]),
        "size": rng.choice(["small", "large", "large", 0, None, "huge"]),
        "late": rng.choice(["yes", False, None]),
        "weight": rng.choice([1, 2, 2, 0]),
    }


@pytest.mark.parametrize(
    ("family", "layout"), [("llama", None), ("bert", "apart"), ("bert", "joint"), ("modernbert", "apart")]
)
def test_words_add_up_to_a_texts_tokens(tmp_path, backbone_of, family, layout):
    source = {"state": "text", "questions": QUESTIONS}
    recipe = make_recipe(tmp_path, {"a.csv": ""}, source, backbone=str(backbone_of(family)), layout=layout)
    spec, tokenizer = describe_model(recipe)
    count = get_family(spec).renderer(spec, tokenizer).count_state_tokens
    asked = []
    counter = TokenCounter(lambda text: asked.append(text) or count(text), tokenizer.backend)
    rng = random.Random(0)
    texts = [random_text(rng, 4) for _ in range(2000)]
    assert list(map(counter, texts)) == list(map(count, texts))
    asked.clear()
    assert (counter("the Red box box box the"), asked) == (count("the Red box box box the"), [])


@pytest.mark.parametrize(
    ("splitter", "added"),
    [
        (None, "box"),
        (pre_tokenizers.Metaspace(split=False), "box"),
        (pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False), "box"),
        (pre_tokenizers.BertPreTokenizer(), "red box"),
        (pre_tokenizers.ByteLevel(add_prefix_space=False), AddedToken("box", rstrip=True)),
    ],
)
def test_a_tokenizer_that_may_join_words_reads_whole_texts(splitter, added):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    backend.add_tokens([added])
    assert not reads_word_by_word(backend)


@pytest.mark.parametrize(
    ("family", "extras", "settings"),
    [
        ("llama", {}, {"max_tokens": 150}),
        ("bert", {}, {"max_tokens": 90, "too_long": "keep_start", "splits": {"stratify": True}}),
        ("bert", {"weight": "weight", "group": "late"}, {"max_tokens": 90, "too_long": "keep_end"}),
        ("llama", {}, {"redact": {"EMAIL": r"\w+@\w+"}}),
    ],
)
def test_entries_are_as_if_each_row_were_the_first(
    tmp_path, backbone_of, monkeypatch, family, extras, settings
):
    rng = random.Random(1)
    files = {
        name: "".join(json.dumps(random_row(rng)) + "\n" for _ in range(300))
        for name in ("a.jsonl", "b.jsonl")
    }
    source = {
        "files": {"train": "a.jsonl", "test": "b.jsonl"},
        "state": "text",
        "questions": QUESTIONS,
        **extras,
    }
    recipe = make_recipe(tmp_path, files, source, backbone=str(backbone_of(family)), **settings)
    inputs = list_inputs(recipe)
    truncator = Truncator(recipe, *describe_model(recipe))

    def make_entries(measure):
        maker = EntryMaker(resolve_here(recipe, inputs), inputs)
        return as_table(
            each for index in (0, 1) for each in maker.entries(index, inputs[index].rows(), measure)
        )

    entries = make_entries(truncator.measure)
    monkeypatch.setattr(Mapper, "find_answer_key", lambda *_: None)
    plain = make_entries(lambda record, _: truncator.measure(record))
    assert entries.drop_columns("observations") == plain.drop_columns("observations")

    tally, _, dropped = write_block(entries, find_shared(entries))
    by_place = {(entry["file"], entry["line"]): entry for entry in dropped}
    expected = RowCounts()
    expected.count(by_place.get((entry["file"], entry["line"]), entry) for entry in plain.to_pylist())
    assert tally == expected
    assert all(tally.fates[0, fate] for fate in ("kept", "rejected", "overlapping"))


@pytest.mark.parametrize("max_rows", [1, 7, 32, 100])
def test_a_chunk_ends_where_a_stored_scoring_job_expects(monkeypatch, max_rows):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 3000)
    rng = random.Random(max_rows)
    rows = [Row(line, {"text": random_text(rng, rng.choice([2] * 30 + [400]))}) for line in range(3000)]
    expected = [[]]
    size = 0
    for row in rows:
        if len(expected[-1]) == max_rows or size >= 3000:
            expected.append([])
            size = 0
        expected[-1].append(list(row[:3]))
        size += len(json.dumps(row[:3]))
    assert [json.loads(f"[{text}]") for text in chunks._batched(iter(rows), max_rows)] == expected
