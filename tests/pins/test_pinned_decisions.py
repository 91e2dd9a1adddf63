"""Whole responses, DataFrames and `score`'s files. Numbers match closely, and all else exactly, in order."""

import csv
import json
import shutil
import tarfile

import numpy as np
import pandas
import pyarrow.parquet
import pytest
from safetensors.numpy import load_file, save_file

from archives import ARCHIVES
from branchwise import Decider, Request
from calling import call, command, endpoint
from pinning import pinned
from toy_task import QUESTIONS

TOLERANCE = 2e-5
COLOUR, SIZE, ROUND = QUESTIONS.values()
TEXTS = [
    "box of box medium green round",
    "the a small red square",
    "and of large blue round",
    "a large red square",
    "большая красная коробка",
    "quixotic zephyrs vex jumpy wizards",
    "box",
    "12345 67890 12345",
]
ASKED = [
    {"state": TEXTS[0], "x_ask": ["round", "colour"]},
    {"state": {"size": "large", "colour": ["red", 3]}, "x_ask": "all"},
    {"state": {"colour": ["red", 3], "size": "large"}, "x_ask": ["size"]},
    {"state": "small red box 4111", "questions": {"z": SIZE, "a": COLOUR, "again": COLOUR}},
    {
        "state": TEXTS[1],
        "questions": {
            "subset": COLOUR | {"criteria": {"blue": None, "red": None}},
            "one": COLOUR | {"criteria": {"green": None}},
            "respelled": COLOUR | {"instructions": "Which colour?", "criteria": {"Red": None, "BLUE": None}},
            "new option": COLOUR | {"criteria": dict.fromkeys(["red", "green", "blue", "box"])},
            "fewer levels": SIZE | {"criteria": ["small", "large"]},
            "new level": SIZE | {"criteria": ["small", "medium", "large", {"very": "large"}]},
        },
    },
    {
        "state": TEXTS[2],
        "questions": {
            "new noul": {"type": "noul", "instructions": "is the box large"},
            "new choice": {"type": "choice", "criteria": {"round": "a round box", "square": None}},
            "round": ROUND,
        },
    },
    {"state": "the large box " * 30, "questions": {"round": ROUND}},
]
COSTS = {
    "colour": {"error": 10, "review": 2.5},
    "size": {
        "matrix": {
            "post": {"small": 0, "medium": 1, "large": 5},
            "van": {"small": 3, "medium": 2, "large": 0},
        }
    },
    "round": {"false_alarm": 2, "miss": 3},
}
PAIRS = ["pair", "pair-without-costs", "larger-is-gone", "larger-is-short", "larger-is-broken"]
MODELS = ["causal", "encoder", "plain", *PAIRS]


def copy_model(source, folder, **changes):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("checksums.json"))
    manifest = json.loads((folder / "manifest.json").read_text())
    for key, value in changes.items():
        manifest[key] = (manifest.get(key) or {}) | value if isinstance(value, dict) else value
    (folder / "manifest.json").write_text(json.dumps(manifest | {"name": folder.name}))
    return manifest


def write_models(root):
    """Edits the archives' checkpoints as files, so that no code under test has a part in making them."""
    causal = copy_model(root / "export/checkpoint", root / "causal")
    # As a folder, since Ray's workers may have started without this storage and its snapshot.
    backbone = {"name": str(root / "home/backbones/branchwise-tests/encoder" / ("0" * 40))}
    copy_model(root / "apart", root / "plain", spec={"backbone": backbone})
    topics = {"share": 0.1, "limit": 0.27, "has_encoder": False, "out_of_scope": ["green"]}
    copy_model(
        root / "plain",
        root / "encoder",
        spec={"key_order": ["colour", "size"], "redact": {"card": r"\b\d{4}\b"}},
        calibration={"temperature": 1.6, "finer": {"choice": 1.0, "choice/2": 0.8, "noul": 3.5}},
        policies=[{"name": name, "question": QUESTIONS[name], "costs": COSTS[name]} for name in COSTS],
        profile=causal["profile"] | {"topics": topics},
    )
    for name in ("ngrams.safetensors", "recipe.json"):
        shutil.copy(root / "causal" / name, root / "encoder")
    save_file({"prototypes": np.eye(16, dtype=np.float32)[:4]}, root / "encoder/topics.safetensors")

    copy_model(root / "causal", root / "short", spec={"limits": {"path_tokens": 60}})
    copy_model(root / "causal", root / "broken")
    head = load_file(root / "causal/head.safetensors")
    save_file({name: np.full_like(head[name], np.nan) for name in head}, root / "broken/head.safetensors")
    for name, larger in zip(PAIRS, ["causal", "causal", "gone", "short", "broken"], strict=True):
        escalation = {"to": str(root / larger), "created": None, "below": 0.8}
        costs = {"policies": []} if name == "pair-without-costs" else {}
        copy_model(root / "encoder", root / name, escalation=escalation, **costs)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("decisions")
    for archive in ("version-1", "encoder-1"):
        with tarfile.open(ARCHIVES / f"{archive}.tar.xz") as file:
            file.extractall(root, filter="data")
    write_models(root)
    return root


def flatten(value, path=""):
    """Returns each leaf's path, type and value, in order. JSON inside a text is opened."""
    if isinstance(value, str) and value.startswith('{"'):
        return flatten(json.loads(value), f"{path}/as text")
    if isinstance(value, dict | list) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [leaf for key, inner in items for leaf in flatten(inner, f"{path}/{key}")]
    return [(path, type(value).__name__, value)]


def assert_pinned(name, values):
    rounded = json.loads(json.dumps(values), parse_float=lambda text: round(float(text), 6))
    expected = flatten(pinned(f"decisions/{name}", rounded))
    for leaf, (path, kind, value) in zip(flatten(values), expected, strict=True):
        assert leaf == (path, kind, pytest.approx(value, abs=TOLERANCE) if kind == "float" else value)


def number(values):
    return {str(index): value for index, value in enumerate(values)}


def describe(frame):
    rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    dtypes = {name: str(dtype) for name, dtype in frame.dtypes.items()}
    return {"dtypes": dtypes} | dict(zip(map(str, frame.index), rows, strict=True))


def choose_requests(model):
    return [*TEXTS, *ASKED] if model in ("causal", "encoder", "pair") else [TEXTS[1], *ASKED[-2:]]


def spell_out(request):
    return {"state": request, "x_ask": "all"} if isinstance(request, str) else request


@pytest.mark.parametrize("model", MODELS)
def test_responses_to_texts_dicts_and_requests(root, model):
    decider = Decider.load(root / model, precision="fp32")
    given = choose_requests(model)
    assert_pinned(model, number(decider.decide_many(given)))
    assert_pinned(model, number(map(decider.decide, given)))
    typed = decider.decide_many([Request.model_validate(spell_out(request)) for request in given])
    assert_pinned(model, number(response.model_dump() for response in typed))


@pytest.mark.parametrize("model", ["causal", "encoder", "plain", "pair", "larger-is-gone"])
def test_a_dataframe_of_texts(root, model):
    texts = [*TEXTS[:3], None, *TEXTS[3:], "box " * 40_000]
    frame = pandas.DataFrame({"text": texts}, index=range(100, 90, -1))
    decider = Decider.load(root / model, precision="fp32")
    assert_pinned(f"{model}-frame", describe(decider.decide_many(frame)))
    assert_pinned(f"{model}-frame", describe(decider.decide_many(frame["text"])))


def test_a_dataframe_of_requests(root):
    requests = [ASKED[0], {"state": "a box", "x_ask": ["weight"]}, ASKED[1], ASKED[5]]
    frame = pandas.DataFrame(requests, index=list("dcba"))
    scores = Decider.load(root / "pair", precision="fp32").decide_many(frame)
    assert_pinned("pair-frame-of-requests", describe(scores))


def read_cell(text):
    return float(text) if "." in text and text.replace(".", "", 1).isdigit() else text


def read_scores(file):
    if file.suffix == ".parquet":
        table = pyarrow.parquet.read_table(file)
        types = {field.name: str(field.type) for field in table.schema}
        return [types, *(list(row.values()) for row in table.to_pylist())]
    with file.open(newline="", encoding="utf-8") as lines:
        if file.suffix == ".csv":
            return [list(map(read_cell, row)) for row in csv.reader(lines)]
        return list(map(json.loads, lines))


@pytest.mark.parametrize(("model", "format"), [("pair", "parquet"), ("encoder", "csv"), ("pair", "jsonl")])
def test_the_files_of_score(root, cluster, capsys, monkeypatch, tmp_path, model, format):
    monkeypatch.chdir(tmp_path)
    texts = [*TEXTS[:2], "", *TEXTS[2:5], "=red box 4111"]
    pandas.DataFrame({"id": range(7, 14), "text": texts}).to_csv("rows.csv", index=False)
    options = ["--out", "scores", "--format", format, "--keep-text", "--actors", 1, "--precision", "fp32"]
    command(capsys, "score", root / model, "rows.csv", *options)
    (file,) = tmp_path.glob("scores/part-*")
    rows = json.loads(json.dumps(read_scores(file)).replace(str(tmp_path), ""))
    assert_pinned(f"score-{format}", {"file": file.name} | number(rows))


@pytest.mark.slow
def test_an_endpoint_gives_the_same_responses(root, tmp_path):
    with endpoint(tmp_path, root / "pair", "--precision", "fp32") as (url, _):
        bodies = [spell_out(request) | {"model": "jev-latest"} for request in choose_requests("pair")]
        assert_pinned("pair", number(call(url, body)[1] for body in bodies))
