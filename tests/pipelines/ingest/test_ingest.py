"""The whole ingest, on real Ray Data."""

import json
import shutil
from pathlib import Path

import pyarrow.fs
import pyarrow.parquet
import pytest

from branchwise import InputError
from branchwise.artifacts.dataset import Dataset, read_records
from branchwise.formats.dataset import SPLITS
from branchwise.lifecycle.records import load_records
from branchwise.storage.location import open_filesystem
from branchwise_pipelines.ingest import job, summary
from branchwise_pipelines.recipe.load import load_recipe
from shown import make_recipe
from toy_task import write_toy_recipe

pytestmark = pytest.mark.usefixtures("cluster")

LOST = {"state": "text", "questions": {"lost": {"type": "noul", "instructions": "Lost?", "label": "lost"}}}
NO_DRAW = dict.fromkeys(SPLITS[1:], 0)


def states(dataset):
    return {split: [record.state for _, record in read_records(dataset, split)] for split in SPLITS}


def listed(path):
    return [tuple(json.loads(line).values()) for line in path.read_text().splitlines()]


def ingest(*arguments):
    place, manifest = job.ingest(*arguments)
    return place.download(), manifest


@pytest.fixture
def run(tmp_path, backbone):
    return lambda files, *sources, **settings: ingest(
        make_recipe(tmp_path, files, *sources, backbone=str(backbone), **settings)
    )


def test_every_row_lands_in_one_of_four_splits_and_new_rows_move_none(tmp_path, backbone):
    dataset, manifest = ingest(load_recipe(write_toy_recipe(tmp_path, backbone, rows=300)), tmp_path / "out")
    before = states(dataset)
    assert manifest.counts == {split: len(rows) for split, rows in before.items()}
    assert sum(manifest.counts.values()) == 300
    assert all(15 <= manifest.counts[split] <= 50 for split in SPLITS[1:])
    assert sum(len(set(rows)) for rows in before.values()) == len(set().union(*before.values()))
    colours = manifest.labels["boxes"]["colour"]["train"]
    assert colours == {
        colour: sum(colour in state for state in before["train"]) for colour in ("blue", "green", "red")
    }
    lengths = sorted(pyarrow.parquet.read_table([*dataset.glob("*/*.parquet")])["tokens"].to_pylist())
    assert manifest.tokens == {
        "min": lengths[0],
        "median": lengths[149],
        "p95": lengths[284],
        "max": lengths[-1],
        "total": sum(lengths),
    }

    _, grown = ingest(load_recipe(write_toy_recipe(tmp_path, backbone, rows=400)), tmp_path / "out")
    assert grown.fingerprint != manifest.fingerprint
    assert {split: rows[: len(before[split])] for split, rows in states(dataset).items()} == before
    assert {path.name for path in tmp_path.iterdir()} == {"boxes.csv", "recipe.yaml", "out"}


def test_a_data_set_is_reused_until_its_data_or_mapping_changes(tmp_path, backbone):
    (tmp_path / "own.py").write_text("def same(row):\n    return row\n")
    path, function = (
        write_toy_recipe(tmp_path, backbone, rows=9),
        f"sources.0.function={tmp_path}/own.py:same",
    )
    dataset, _ = ingest(load_recipe(path, [function]))
    written = (dataset / "dataset.json").stat().st_mtime_ns
    assert ingest(load_recipe(path, [function, "train.lr=1", "seed=3", "sources.0.share=2"]))[0] == dataset
    assert (dataset / "dataset.json").stat().st_mtime_ns == written
    (tmp_path / "own.py").write_text("def same(row):\n    return row | {'text': 'box'}\n")
    changed, _ = ingest(load_recipe(path, [function]))
    assert {state for rows in states(changed).values() for state in rows} == {"box"}


def test_no_state_or_group_lies_in_two_splits(run):
    files = {
        "train.csv": "text,who,lost\nSame  Text,1,y\nown,2,y\nkin,9,y\nalso valid,3,n\n",
        "valid.csv": "text,who,lost\nsame text,4,y\nalso valid,5,n\n",
        "test.csv": "text,who,lost\nsame text,6,y\nother,9,n\n",
        "task.csv": "text,lost\nheld out,y\nOWN TOO,n\n",
        "more.csv": "text,lost\nown too,n\n",
    }
    given = {"train": "train.csv", "validation": "valid.csv", "test": "test.csv"}
    sources = [
        LOST | {"files": given, "group": "who"},
        LOST | {"files": "task.csv", "task": "new"},
        LOST | {"files": "more.csv"},
    ]
    dataset, manifest = run(files, *sources, splits=NO_DRAW | {"held_out_tasks": ["new"]})
    assert states(dataset) == {
        "train": ["own"],
        "validation": ["also valid"],
        "calibration": [],
        "test": ["same text", "other", "held out", "OWN TOO"],
    }
    assert [source.overlapping for source in manifest.sources] == [4, 0, 1]
    assert sorted(listed(dataset / "overlaps.jsonl")) == [
        ("more.csv", 2, "dropped from train: its state is also in test."),
        ("train.csv", 2, "dropped from train: its state is also in test."),
        ("train.csv", 4, "dropped from train: its group is also in test."),
        ("train.csv", 5, "dropped from train: its state is also in validation."),
        ("valid.csv", 2, "dropped from validation: its state is also in test."),
    ]


def test_a_time_cut_holds_out_the_latest_rows(run):
    days = ["28.02.2025", "01.03.2025", "31.03.2025", "01.04.2025", ""]
    files = {"rows.csv": "text;on;lost\n" + "".join(f"day {n};{day};y\n" for n, day in enumerate(days))}
    splits = {
        "validation": 0.5,
        "calibration": 0,
        "from_time": {"validation": "2025-03-01", "test": "2025-04-01"},
    }
    dataset, _ = run(files, LOST | {"time": "on", "day_first": True}, splits=splits, tolerated_rejects=0.2)
    assert states(dataset) == {
        "train": ["day 0"],
        "validation": ["day 1", "day 2"],
        "calibration": [],
        "test": ["day 3"],
    }
    assert "no time" in listed(dataset / "rejects.jsonl")[0][2]


def test_raters_rows_merge_across_files_and_chunks(run):
    rows = "".join(f"item {n % 700},{'y' if n < 700 else 'n'}\n" for n in range(2100))
    files = {
        "a.csv": f"text,lost\n{rows}bad,perhaps\n",
        "b.csv": "text,lost\nitem 0,y\n",
        "c.csv": "text,lost\nx,y\n",
    }
    by_rater = LOST | {"files": "[ab].csv", "one_row_per_rater": True}
    dataset, manifest = run(files, by_rater, LOST | {"files": "c.csv"}, splits=NO_DRAW)
    targets = [record.questions["lost"].target for _, record in read_records(dataset, "train")]
    assert targets == [{"true": 2, "false": 2}, *[{"true": 1, "false": 2}] * 699, None]
    assert manifest.sources[0].model_dump(exclude_defaults=True) == {
        "task": "t",
        "rows": 2102,
        "kept": 700,
        "merged": 1401,
        "rejected": 1,
    }


def test_bad_rows_are_listed_and_too_many_stop_the_ingest(run, home):
    good = "".join(f"row {n} of a@b.c,y\n" for n in range(96))
    files = {"rows.csv": f"text,lost\n{good},y\nx,a@b.c\nx,y,z\n{'red ' * 500},n\n"}
    limits = {"max_tokens": 200, "redact": {"EMAIL": r"\w@\w\.\w"}}
    dataset, manifest = run(files, LOST, tolerated_rejects=0.04, **limits)
    rejects = listed(dataset / "rejects.jsonl")
    assert [(source, line) for source, line, _ in rejects] == [("rows.csv", line) for line in range(98, 102)]
    for (*_, reason), cause in zip(
        rejects, ["is empty", "holds '[EMAIL]'", "3 fields", "`too_long`"], strict=True
    ):
        assert cause in reason
    assert (manifest.total("rejected"), sum(manifest.counts.values())) == (4, 96)
    assert all(state.endswith("[EMAIL]") for rows in states(dataset).values() for state in rows)

    before = set((home / "datasets").iterdir())
    with pytest.raises(InputError, match=r"4 of the 100 rows of sources\.0") as raised:
        run(files, LOST, tolerated_rejects=0.039, **limits)
    assert listed(Path(str(raised.value).split()[-1].removesuffix("."))) == rejects
    assert set((home / "datasets").iterdir()) == before

    _, manifest = run(files, LOST, tolerated_rejects=0.03, too_long="keep_end", **limits)
    assert (manifest.total("shortened"), manifest.tokens["max"]) == (1, 200)


def test_a_mistyped_optional_label_stops_the_ingest(run):
    questions = LOST["questions"] | {"late": LOST["questions"]["lost"] | {"label": "lat", "optional": True}}
    with pytest.raises(InputError, match="no row has the column 'lat'"):
        run({"rows.jsonl": '{"text": "a", "lost": 1, "late": 0}'}, LOST | {"questions": questions})


def test_a_file_with_no_rows_is_a_clear_error(run):
    with pytest.raises(InputError, match="no rows"):
        run({"rows.csv": "text,lost\n"}, LOST)


def test_a_folder_of_other_files_is_never_overwritten(tmp_path, backbone):
    with pytest.raises(InputError, match="something other than a data set"):
        ingest(load_recipe(write_toy_recipe(tmp_path, backbone)), tmp_path)


def test_an_object_store_is_read_and_written_by_uri(run, bucket, monkeypatch):
    store, _ = open_filesystem(str(bucket))
    for name in ("in/day 1.csv.gz", "in/day 2.csv", "in/old/3.csv"):
        with store.open_output_stream(f"{bucket.name}/{name}") as file:
            file.write(f"text,lost\n{name},y\n".encode())
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(bucket / "out"))
    by_root = LOST | {"files": {"train": "day*", "test": str(bucket / "in/old")}}
    dataset, _ = run({"unused": ""}, by_root, data_root=str(bucket / "in"), splits=NO_DRAW)
    assert states(dataset)["train"] == ["in/day 1.csv.gz", "in/day 2.csv"]
    (name,) = (bucket / "out/datasets").names()
    ((place, _),) = load_records(str(bucket / "out/datasets" / name / "test"), "train")
    assert place == f"s3://{bucket.name}/in/old/3.csv, line 2"
    with pytest.raises(InputError, match="no data file at s3://missing"):
        run({"unused": ""}, LOST | {"files": str(bucket / "x.csv").replace(bucket.name, "missing")})


def test_a_hugging_face_data_set_gives_its_splits_and_class_names(run, tmp_path):
    import datasets

    features = datasets.Features(
        text=datasets.Value("string"), team=datasets.ClassLabel(names=["post", "pay"])
    )
    for split, teams in {"train": [0, 1], "dev": [1], "test": [-1]}.items():
        rows = {"text": [f"{split} {team}" for team in teams], "team": teams}
        datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / "local" / f"{split}.parquet")
    source = {"dataset": "local", "state": "text", "questions": {"team": {"type": "choice", "label": "team"}}}
    dataset, manifest = run({}, source, splits=NO_DRAW, tolerated_rejects=0.25)
    assert manifest.labels["t"]["team"] == {"train": {"pay": 1, "post": 1}, "validation": {"pay": 1}}
    assert listed(dataset / "rejects.jsonl")[0][:2] == ("local[test]", 1)
    with pytest.raises(InputError, match="Did you mean 'validation'"):
        run({}, source | {"files": {"test": "valdation"}})


def test_a_data_set_with_only_the_first_fields_still_opens(trained, tmp_path):
    dataset = shutil.copytree(trained["dataset"], tmp_path / "old")
    expected, manifest = states(dataset), Dataset.at(dataset).manifest()
    (dataset / "dataset.json").write_text(
        manifest.model_dump_json(include={"format_version", "fingerprint", "counts"})
    )
    for part in dataset.glob("*/*.parquet"):
        pyarrow.parquet.write_table(pyarrow.parquet.read_table(part).drop_columns("source"), part)
    assert states(dataset) == expected


def test_a_sample_is_even_within_each_split_and_a_larger_one_holds_it(run):
    files = {"a.csv": "text,lost\n" + "".join(f"box {n},{n % 2}\n" for n in range(1500))}
    whole = states(run(files, LOST)[0])
    dataset, manifest = run(files, LOST | {"sample": {"train": 0.1, "test": 0.5}})
    small, half = states(dataset), states(run(files, LOST | {"sample": 0.5})[0])
    assert (small["validation"], small["test"]) == (whole["validation"], half["test"])
    assert set(small["train"]) < set(half["train"])
    assert all(0.35 < len(half[split]) / len(whole[split]) < 0.65 for split in SPLITS)
    assert manifest.total("filtered") == 1500 - sum(map(len, small.values()))


def test_training_rows_with_no_label_leave_their_states_unless_those_are_held_out(run):
    files = {
        "train.csv": "text,who,lost\none,1,y\ntwo,2,n\nmail a@b,3,\nMAIL  a@b,3,#N/A\n"
        "tested,4,\nkin,9,\nno,0,\n",
        "test.csv": "text,who,lost\nTested,9,y\nblank in the test,8,\n",
    }
    question = LOST["questions"]["lost"] | {"optional": True}
    source = {"files": {"train": "train.csv", "test": "test.csv"}, "state": "text", "group": "who"}
    source |= {"questions": {"lost": question}, "where": {"who": {"at_least": 1}}}
    folder, manifest = run(files, source, splits=NO_DRAW, redact={"EMAIL": r"\w@\w"})
    assert Dataset.at(folder).unlabelled_states() == ["mail [EMAIL]"]
    assert (manifest.counts["train"], manifest.total("filtered"), manifest.unlabelled) == (2, 6, 1)
    assert not listed(folder / "overlaps.jsonl") and not listed(folder / "rejects.jsonl")


def test_the_unlabelled_states_are_a_bounded_sample_with_no_logged_request(run, monkeypatch):
    monkeypatch.setattr(summary, "MAX_UNLABELLED", 20)
    rows = [{"text": f"box {n}", "lost": "y" if n < 2 else None} for n in range(60)]
    rows += [{"text": f"logged {n}", "x_request_id": f"r{n}"} for n in range(600)]
    source = {"state": "text", "questions": {"lost": LOST["questions"]["lost"] | {"optional": True}}}
    samples = [
        Dataset.at(run({"t.json": json.dumps(order)}, source)[0]).unlabelled_states()
        for order in (rows, rows[::-1])
    ]
    assert samples[0] == samples[1] and len(set(samples[0])) == 20
    assert set(samples[0]) < {f"box {n}" for n in range(2, 60)}


def test_rows_are_taken_in_the_order_of_the_table_from_any_file(run):
    files = {f"{name}.csv": "text,lost\n" + "".join(f"{name} {n},y\n" for n in range(5)) for name in "ba"}
    dataset = Dataset.at(run(files, {"files": list(files), **LOST}, splits=NO_DRAW)[0])
    texts = dataset.table("train")["record"].to_pylist()
    assert dataset.take("train", [7, 0, 7, 4, 5]) == [texts[row] for row in (7, 0, 7, 4, 5)]
    assert dataset.take("test", []) == dataset.unlabelled_states() == []
