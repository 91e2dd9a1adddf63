"""Offline scoring, on real Ray Data actors."""

import csv
import json
import shutil
from functools import partial

import pyarrow.parquet
import pytest

from branchwise import Decider, InputError
from branchwise.artifacts.dataset import read_records
from branchwise.cluster import session
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.score.folder import ScoreFolder
from branchwise_pipelines.score.job import score
from branchwise_pipelines.score.plan import make_plan
from shown import parquet, write_files
from tiny import numbers, random_requests
from toy_task import QUESTIONS

TEXTS = [f"{'the ' * n}{colour} square" for n in range(9) for colour in ("red", "green", "blue")]


@pytest.fixture
def run(trained, tmp_path):
    def run(files, actors=None, **options):
        write_files(tmp_path / "in", files)
        plan = make_plan(trained["model"], str(tmp_path / "in"), **options)
        return score(plan, ScoreFolder.claim(tmp_path / "out", plan, rows_per_file=5), actors).dump()

    return run


def json_rows(folder):
    return [
        json.loads(line) for part in sorted(folder.glob("*.jsonl")) for line in part.read_text().splitlines()
    ]


def test_the_models_own_questions_get_deciders_answers_and_a_rerun_fills_the_gaps(run, trained, tmp_path):
    rows = [{"Order ID": 2**60 + n, "text": text, "note": "x"} for n, text in enumerate([*TEXTS, None])]
    files = {"a.parquet": parquet(rows[:12]), "b.parquet": parquet(rows[12:])}
    run = partial(run, keeps_text=True)
    result = run(files, actors=2)
    assert (result["rows"], result["failed"], result["resumed"], result["ids"]) == (28, 1, 0, ["Order ID"])
    *scored, failed = table = pyarrow.parquet.read_table(tmp_path / "out").to_pylist()
    assert [row["Order ID"] for row in table] == [row["Order ID"] for row in rows]
    assert [row["state"] for row in table] == [*TEXTS, None]
    assert (failed["source_line"], failed["round"], "is empty" in failed["error"]) == (16, None, True)

    responses = Decider.load(trained["model"]).decide_many(
        {"state": text, "questions": QUESTIONS} for text in TEXTS
    )
    for row, response in zip(scored, responses, strict=True):
        colour, size, is_round = response["answers"].values()
        assert row["colour"] == colour["choice"]
        assert row["colour.top_probability"] == pytest.approx(max(numbers(colour)), abs=1e-5)
        own = [value for name, value in row.items() if ".p." in name] + [row["size"], row["round"]]
        assert own == pytest.approx(
            [*numbers(colour), *numbers(size), size["score"], is_round["noul"]], abs=1e-5
        )

    min((tmp_path / "out").glob("*.parquet")).unlink()
    assert run(files) == result | {"resumed": 23}
    assert pyarrow.parquet.read_table(tmp_path / "out")["Order ID"].to_pylist() == [
        row["Order ID"] for row in rows
    ]
    assert run(files)["resumed"] == 28
    with pytest.raises(InputError, match="another choice of --id"):
        run(files, ids=["note"])
    with pytest.raises(InputError, match="another data"):
        run({"a.parquet": parquet(rows[:11])})


def test_a_small_file_needs_no_ray_and_a_bad_row_keeps_its_reason(run, tmp_path, monkeypatch):
    monkeypatch.delattr(session, "connected")
    assert run({"a.csv": "id,TEXT\n1,red\n2,\n3,red,box\n4,r\u00e9d\n"}, keeps_text=True)["failed"] == 2
    red, empty, too_wide, accented = pyarrow.parquet.read_table(tmp_path / "out").to_pylist()
    assert (red["state"], red["error"], accented["state"], accented["id"]) == ("red", None, "r\u00e9d", "4")
    assert "is empty" in empty["error"]
    assert "has 3 fields" in too_wide["error"]


def test_requests_and_ingested_data_sets_are_asked_their_own_questions(run, trained, tmp_path):
    requests = [request | {"id": number} for number, request in enumerate(random_requests(0, count=7))]
    run({"r.jsonl": "\n".join(map(json.dumps, requests)) + "\n{broken"}, output="jsonl")
    *scored, broken = json_rows(tmp_path / "out")
    assert ([row["id"] for row in scored], broken["source_line"], broken["answers"]) == (
        list(range(7)),
        8,
        None,
    )
    for row, response in zip(scored, Decider.load(trained["model"]).decide_many(requests), strict=True):
        for name, answer in response["answers"].items():
            assert numbers(row["answers"][name]) == pytest.approx(numbers(answer), abs=1e-5)

    plan = make_plan(trained["model"], trained["dataset"], output="jsonl")
    score(plan, ScoreFolder.claim(tmp_path / "test", plan, 500))
    places = [f"{row['file']}, line {row['line']}" for row in json_rows(tmp_path / "test")]
    assert places == [place for place, _ in read_records(tmp_path / trained["dataset"], "test")]


def test_a_recipes_questions_are_written_to_csv_with_no_formula(run, tmp_path):
    question = {"type": "choice", "criteria": ["=1+1", "@SUM(A1)"]}
    own = {"type": "choice", "criteria_from": ["body", "key"]}
    source = {"files": "unread.csv", "state": "text", "questions": {"+q": question, "own": own}}
    recipe = Recipe(name="r", sources=[source], max_tokens=400, too_long="keep_start")
    keys = ["=cmd|' /C calc'!A0", "-2+3", "-7", "007"]
    content = "key;body;text\n" + "".join(f"{key};box;{'red ' * 300 * n}\n" for n, key in enumerate(keys, 1))
    result = run(
        {"a.csv": content}, recipe=recipe, ids=["key"], output="csv", overrides=["state='{body} {text}'"]
    )
    (part,) = (tmp_path / "out").glob("*.csv")
    rows = list(csv.DictReader(part.read_text("utf-8-sig").splitlines()))
    assert [row["key"] for row in rows] == [f"'{keys[0]}", "'-2+3", "-7", "007"]
    assert {row["'+q"] for row in rows} <= {"'=1+1", "'@SUM(A1)"}
    assert list(json.loads(rows[3]["own.probabilities"])) == ["box", "007"]
    assert (result["shortened"], [row["shortened"] for row in rows]) == (3, ["False", "True", "True", "True"])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("id,body\n1,a\n", {}, "header with the columns 'text'"),
        ("id,text\n", {}, "no readable rows"),
        ("id,text\n1,a\n", {"ids": ["idd"]}, "Did you mean 'id'"),
        ("colour,text\n1,a\n", {"ids": ["colour"]}, "Two columns"),
        ("answers,text\n1,a\n", {"ids": ["answers"]}, "named 'answers'"),
        ("id,text\n1,a\n", {"task": "box"}, "Did you mean 'boxes'"),
        ("id,text\n1,a\n", {"overrides": ["stat=id"]}, "Did you mean 'state'"),
    ],
)
def test_a_mistake_is_found_before_anything_is_written(run, tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        run({"a.csv": content}, **options)
    assert not (tmp_path / "out").exists()


def test_scores_inside_the_scored_folder_are_not_data(trained, tmp_path):
    write_files(tmp_path, {"a.csv": "text\nred\n", "scores/part-00000-0000000.csv": "colour\nred\n"})
    plan = make_plan(trained["model"], str(tmp_path), out=tmp_path / "scores")
    assert [part.name for part in plan.inputs] == [str(tmp_path / "a.csv")]
    with pytest.raises(InputError, match="inside --out"):
        make_plan(trained["model"], str(tmp_path / "a.csv"), out=tmp_path)


def test_a_function_that_a_checkpoint_names_is_not_run_unasked(trained, tmp_path):
    folder = shutil.copytree(trained["checkpoint"], tmp_path / "model")
    write_files(tmp_path, {"a.csv": "text\nred, or blue\n", "own.py": "raise SystemExit"})
    recipe = json.loads((folder / "recipe.json").read_text())
    recipe["sources"][0]["function"] = f"{tmp_path}/own.py:f"
    (folder / "recipe.json").write_text(json.dumps(recipe))
    with pytest.raises(InputError, match="give --recipe"):
        make_plan(str(folder), str(tmp_path / "a.csv"))
    (part,) = make_plan(str(folder), str(tmp_path / "a.csv"), overrides=["function=null"]).inputs
    assert [row.values for row in part.rows()] == [{"text": "red, or blue"}]

    (folder / "recipe.json").unlink()
    with pytest.raises(InputError, match="keeps no questions"):
        make_plan(str(folder), str(tmp_path / "a.csv"))
