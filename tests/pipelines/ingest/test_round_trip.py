"""Any valid record survives ingest and reading back, with its option order and its state's shape."""

import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from branchwise.artifacts.dataset import read_records
from branchwise_pipelines.ingest.job import ingest
from shown import make_recipe

TEXT = st.text(max_size=12) | st.sampled_from(
    ["2024-01-01", "01", "NaN", "null", "a\u2028b\r\n", "=1", "{x}"]
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT
JSON = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)
CONTENT = TEXT | st.lists(JSON, max_size=3) | st.dictionaries(TEXT, JSON, max_size=3)


@st.composite
def questions(draw):
    question = {
        "type": draw(st.sampled_from(["choice", "score", "noul"])),
        "instructions": draw(CONTENT.filter(bool)),
    }
    labels = [False, True]
    if question["type"] == "choice":
        question["criteria"] = draw(st.dictionaries(TEXT, st.none() | CONTENT, min_size=1, max_size=5))
        labels = list(question["criteria"])
    elif question["type"] == "score":
        question["criteria"] = draw(st.lists(CONTENT, min_size=1, max_size=4))
        labels = list(range(len(question["criteria"])))
    keys = st.sampled_from([label if isinstance(label, str) else json.dumps(label) for label in labels])
    answers = {
        "label": st.sampled_from(labels),
        "target": st.dictionaries(keys, st.floats(0.01, 99), min_size=1),
    }
    return question | {
        key: draw(answers[key]) for key in draw(st.sampled_from([["label"], ["target"], list(answers)]))
    }


RECORDS = st.fixed_dictionaries(
    {"state": CONTENT, "questions": st.dictionaries(TEXT.filter(bool), questions(), min_size=1, max_size=3)},
    optional={
        "task": TEXT,
        "group": TEXT | st.integers(),
        "time": TEXT | st.floats(0, 2e9),
        "slices": st.lists(TEXT, max_size=2) | st.dictionaries(TEXT, TEXT, max_size=2),
        "weight": st.floats(0.1, 9),
    },
)


def test_any_valid_record_survives(cluster, tmp_path, backbone):
    records = []

    @settings(
        max_examples=300,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(RECORDS)
    def collect(record):
        records.append(record)

    collect()
    lines = "\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    files = {"all.jsonl": lines, "all.json": json.dumps(records)}
    recipe = make_recipe(
        tmp_path, files, {"files": {"test": list(files)}}, backbone=str(backbone), tolerated_rejects=0
    )
    stored = [record.model_dump() for _, record in read_records(ingest(recipe)[0].download(), "test")]

    for given_record, found in zip(records * 2, stored, strict=True):
        # As JSON text, which tells one order from another, and 1 from 1.0 and true.
        assert list(found["questions"]) == list(given_record["questions"])
        for name, question in given_record["questions"].items():
            assert json.dumps({key: found["questions"][name][key] for key in question}) == json.dumps(
                question
            )
        rest = [key for key in given_record if key != "questions"]
        assert json.dumps([found[key] for key in rest]) == json.dumps([given_record[key] for key in rest])
