"""A starter recipe runs as it is, and reads the file as its owner would."""

import json
import re
import shlex
import timeit
from collections import Counter

import pytest

from branchwise import InputError
from branchwise.artifacts.backbones import describe_backbone
from branchwise_pipelines.ingest.sources import list_inputs
from branchwise_pipelines.ingest.splits import draw_split, split_shares
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.recipe.schema import MULTILINGUAL_ENCODER, SMALL_BACKBONE
from branchwise_pipelines.recipe.teaching import SMALL_ENCODER
from branchwise_pipelines.tables.starter import sample
from branchwise_pipelines.tables.starter.held_out import choose_splits
from branchwise_pipelines.tables.starter.recipe import starter_recipe
from shown import parquet, shown, start_records, table, workbook, write_files

HEADER = ["Ticket ID", "Opened", "Customer Name", "Message", "Team", "Priority", "Refund?", "Channel"]
TICKETS = [
    [n, f"2025-01-{n % 5 + 10}", f"Person x{n}", f"Hello, parcel {n}; is it\nlate?", *labels]
    for n in range(40)
    for labels in [
        (
            ["NA", "01", "None"][n % 3],
            ["High", "low", "Medium", "low"][n % 4],
            ["Yes", "no"][n % 2],
            "ab"[n % 2],
        )
    ]
]


@pytest.fixture
def started(tmp_path):
    return lambda name, content, **choices: start_records(tmp_path, {name: content}, **choices)


OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in TICKETS]
FILES = {
    "plain.csv": table([HEADER, *TICKETS]),
    "Tickets (Zürich) #1.csv": "\ufeffExport, January\r\n\r\n" + table([HEADER, [], *TICKETS], ";"),
    "joined.csv": "\ufeff" + table([HEADER, *TICKETS[:20]]) + "\ufeff" + table([HEADER, *TICKETS[20:]]),
    "totals.csv": table([HEADER, *TICKETS, ["Total", "", "", "", 40, 40, 20, ""]]),
    "two-row header.csv": table([["Ticket", "", "", "", "Answers", "", "", "Other"], HEADER, *TICKETS]),
    "arrays.json": json.dumps([HEADER, *TICKETS]),
    "pandas.json": json.dumps({"columns": HEADER, "index": list(range(40)), "data": TICKETS}),
    "tabs.txt": table([HEADER, *TICKETS], "\t"),
    "book.xlsx": workbook(Notes=[["read me"]], Data=[["Export"], [], HEADER, *TICKETS]),
    "rows.parquet": parquet(OBJECTS),
    "page.json": json.dumps({"tags": ["a"], "rows": OBJECTS}),
}


@pytest.mark.parametrize("name", FILES)
def test_it_finds_the_text_the_labels_and_their_types(started, name):
    records = started(name, FILES[name])
    assert [record.state for record in records] == [row[3] for row in TICKETS]
    assert {name: (q.type, q.criteria, q.label) for name, q in records[0].questions.items()} == {
        "team": ("choice", {"01": None, "NA": None, "None": None}, "NA"),
        "priority": ("score", ["low", "Medium", "High"], 2),
        "refund": ("noul", None, True),
    }


def test_a_file_with_no_header_loses_no_row(started):
    rows = [["spam" if n % 8 == 0 else "ham", f"see you at {n} then"] for n in range(40)]
    assert [[r.questions["column1"].label, r.state] for r in started("sms.tsv", table(rows, "\t"))] == rows


def test_several_texts_are_an_object_without_what_was_written_afterwards(started):
    rows = [
        [f"about {n} it", f"it is about box {n}", f"we sent them box {n}, as they had asked", n % 5 + 1]
        for n in range(40)
    ]
    record = started("t.csv", table([["subject", "body", "resolution", "stars"], *rows]))[0]
    assert (list(record.state), record.questions["stars"].criteria) == (["subject", "body"], list("12345"))


def test_a_column_called_label_is_the_only_question_unless_others_are_named(started):
    content = table(
        [["text", "genre", "label"], *([f"box {n} here", "ab"[n % 2], n % 4 if n else ""] for n in range(40))]
    )
    records = started("t.csv", content)
    assert (len(records), {name: q.type for name, q in records[0].questions.items()}) == (
        39,
        {"label": "choice"},
    )
    records = started("t.csv", content, labels=["Genre", "label"])
    assert [list(record.questions) for record in records[:2]] == [["genre"], ["genre", "label"]]


def test_traces_become_turns_and_labelled_records_stay_as_they_are(started):
    turns = [{"role": "user", "content": "fix it"}, {"role": "tool", "content": "failed"}]
    records = started(
        "t.jsonl",
        "\n".join(json.dumps({"run_id": n, "messages": turns, "resolved": n % 2 == 0}) for n in range(9)),
    )
    assert (records[0].state, records[0].questions["resolved"].label) == (turns, True)
    again = started("r.jsonl", "\n".join(record.as_json() for record in records))
    assert again == records


@pytest.mark.parametrize(
    "title", ["Generated,2025-01-01\n", "Export, by team\n\n", "Report:,tickets\n\n", ""]
)
def test_a_title_as_wide_as_the_table_is_no_header(started, title):
    rows = [[f"box {n} here", "ab"[n % 2]] for n in range(9)]
    assert [
        [r.state, r.questions["team"].label]
        for r in started("t.csv", title + table([["text", "team"], *rows]))
    ] == rows


def test_the_label_in_words_stays_out_and_repeated_names_are_told_apart(started):
    header = ["Comment", "Comment", "label_text", "close_notes", "label"]
    rows = [
        [
            f"box {n} here",
            f"and {n} there",
            f"this one is about the matter {n % 2}",
            f"closed as number {n} by the desk",
            "ab"[n % 2],
        ]
        for n in range(30)
    ]
    assert started("t.csv", table([header, *rows]))[0].state == {
        "Comment 1": "box 0 here",
        "Comment 2": "and 0 there",
    }


def test_a_deep_column_of_amounts_is_binned(started):
    rows = [{"text": f"box {n} here", "a": {"b": {"hours": n}}} for n in range(50)]
    records = started("t.json", json.dumps(rows), labels=["a.b.hours"])
    assert [record.questions["a_b_hours"].label for record in records] == [n // 10 for n in range(50)]


def test_files_named_for_their_splits_keep_them(tmp_path):
    content = table([["text", "team"], *([f"box {n} here", "ab"[n % 2]] for n in range(9))])
    write_files(tmp_path, dict.fromkeys(["d/train.csv", "d/x_dev.csv", "d/test.csv"], content))
    (tmp_path / "recipe.yaml").write_text(starter_recipe(str(tmp_path / "d")))
    files = load_recipe(tmp_path / "recipe.yaml").sources[0].files
    assert files == {"train": ["d/train.csv"], "validation": ["d/x_dev.csv"], "test": ["d/test.csv"]}


@pytest.mark.parametrize("labelled", [200, 250, 330, 460])
def test_a_small_file_for_a_causal_model_is_split_so_that_the_gate_has_enough(tmp_path, labelled):
    rows = [
        {
            "state": f"box {n}",
            "questions": {"q": {"type": "noul", "instructions": f"{n}?", "label": n % 2 > 0}},
        }
        for n in range(labelled)
    ]
    recipe = start_recipe(tmp_path, "t.jsonl", "\n".join(map(json.dumps, rows)))
    counts = Counter(
        draw_split(record, split_shares(record, "train", set(), recipe.sources[0], recipe.splits))
        for record in shown(recipe)
    )
    assert counts.total() == labelled and counts["train"] > labelled / 3
    assert min(counts["validation"], counts["calibration"]) >= 30


@pytest.mark.parametrize(
    ("rows", "rare_share", "has_test", "shares"),
    [
        (30, None, False, (0, 0, 0)),
        (999, None, False, (0, 0, 0)),
        (5000, None, False, (0, 0, 0.1)),
        (5000, None, True, (0, 0, 0)),
        (5001, None, False, (0.06, 0, 0.1)),
        (20_001, None, True, (0.06, 0.06, 0)),
        (1_000_000, None, False, (0.003, 0.003, 0.003)),
        (3000, 0.03, False, (0, 0, 0)),
        (20_000, 0.03, False, (0, 0, 0.1)),
        (40_000, 0.03, False, (0.06, 0.06, 0.075)),
        (1_000_000, 0.001, False, (0.05, 0.05, 0.05)),
    ],
)
def test_an_encoder_holds_out_only_what_judging_needs(rows, rare_share, has_test, shares):
    splits, _ = choose_splits(rows, rare_share, has_test, is_exact=True)
    assert (splits["validation"], splits["calibration"], splits["test"]) == shares
    assert ("cross_validate" in splits) == (not splits["calibration"])


def test_the_shares_go_by_the_labelled_rows_of_the_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLED_ROWS", 100)
    for every, share in [(1, 0.06), (3, 0)]:
        rows = [[f"box {n} here", "ab"[n % 2] * (n % every == 0)] for n in range(6000)]
        recipe = start_recipe(tmp_path, "t.csv", table([["text", "team"], *rows]))
        assert recipe.splits.validation == share


def test_rows_with_no_label_are_neither_bad_nor_left_out_by_a_filter(tmp_path):
    rows = [[f"box {n} here", "ab"[n % 2] * (n < 40)] for n in range(400)]
    recipe = start_recipe(tmp_path, "t.csv", table([["text", "team"], *rows]))
    assert len(shown(recipe)) == 40 and not recipe.sources[0].where and recipe.tolerated_rejects == 0.01


@pytest.mark.parametrize(("rows", "says_so"), [(29, True), (30, False)])
def test_a_file_too_small_for_the_gate_says_so(tmp_path, rows, says_so):
    write_files(tmp_path, {"t.csv": table([HEADER, *TICKETS[:rows]])})
    assert ("--data or --force" in starter_recipe(str(tmp_path / "t.csv"))) == says_so


@pytest.mark.parametrize(
    ("usual", "rare", "target"),
    [
        (["no"], "Yes", "kind=true:0.9"),
        (["1"], "0", "kind=false:0.9"),
        (["a", "b"], "legal threat", "'kind=legal threat:0.9'"),
        (["a", "b", "a; b"], "a; c", "kind_c=true:0.9"),
    ],
)
def test_a_rare_answer_is_named_with_the_flag_for_it(tmp_path, caplog, usual, rare, target):
    for every, is_named in [(41, True), (5, False)]:
        caplog.clear()
        rows = [[f"box {n} here", usual[n % len(usual)] if n % every else rare] for n in range(1200)]
        recipe = start_recipe(tmp_path, "t.csv", table([["text", "kind"], *rows]))
        for said in (caplog.text, (tmp_path / "recipe.yaml").read_text()):
            assert (f"thresholds models:/t/1 --min-recall {target}`" in said) == is_named
        assert recipe.splits.test == (0 if is_named else 0.1)


@pytest.mark.parametrize(
    ("rows", "every", "advice"),
    [(3000, 50, "takes about 1,375 more"), (3000, 30, "hold out 40%"), (8000, 12, "is caught, follow `run`")],
)
def test_the_advice_on_a_rare_answer_holds_out_enough_for_a_promise(tmp_path, caplog, rows, every, advice):
    cells = [[f"box {n} here", "no" if n % every else "yes"] for n in range(rows)]
    start_recipe(tmp_path, "t.csv", table([["text", "kind"], *cells]))
    assert advice in caplog.text
    for command in re.findall(r"`branchwise run RECIPE (.*?)`", caplog.text):
        recipe = load_recipe(tmp_path / "recipe.yaml", shlex.split(command))
        assert (recipe.promises.min_recall, recipe.promises.share) == ({"kind": {"true": 0.9}}, 0.4)


@pytest.mark.parametrize("location", ["d/old.csv", "d", "d/*.csv"])
def test_a_test_file_is_never_trained_on(tmp_path, location):
    content = table([["text", "team"], *([f"box {n} here", "ab"[n % 2]] for n in range(9))])
    write_files(tmp_path, dict.fromkeys(["d/old.csv", "d/new.csv"], content))
    recipe = starter_recipe(str(tmp_path / location), test=str(tmp_path / "d/new.csv"))
    (tmp_path / "recipe.yaml").write_text(recipe)
    inputs = list_inputs(load_recipe(tmp_path / "recipe.yaml"))
    assert [(part.split, part.name[-7:]) for part in inputs] == [("train", "old.csv"), ("test", "new.csv")]
    with pytest.raises(InputError, match="nothing to train on"):
        starter_recipe(str(tmp_path / "d/new.csv"), test=str(tmp_path / "d"))


def test_quotes_that_do_not_pair_up_between_tabs_are_text(started):
    texts = [f'"Box" {n} is here' for n in range(9)]
    content = "text\tteam\n" + "".join(f"{text}\t{'ab'[n % 2]}\n" for n, text in enumerate(texts))
    assert [record.state for record in started("t.tsv", content)] == texts


def test_the_time_of_a_causal_model_grows_with_the_texts(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(timeit, "repeat", lambda *_, **__: [0.01])
    for words in (1, 4000):
        rows = [
            {
                "state": "box " * words,
                "questions": {"q": {"type": "noul", "instructions": f"{n}?", "label": n > 99}},
            }
            for n in range(400)
        ]
        start_recipe(tmp_path, "t.jsonl", "\n".join(map(json.dumps, rows)))
    assert re.findall("will take about (.*) on this machine", caplog.text) == ["2 minutes", "4 hours"]


def test_nothing_is_cut_from_a_text_of_thirty_thousand_tokens(tmp_path, backbone_of):
    rows = [["box " * (5 + 30_000 * (n == 0)) + str(n), "ab"[n % 2]] for n in range(6)]
    recipe = start_recipe(tmp_path, "t.csv", table([["text", "team"], *rows]))
    assert recipe.backbone == SMALL_ENCODER
    recipe.backbone = str(backbone_of("bert"))
    assert [record.state for record in shown(recipe)] == [text for text, _ in rows]


def test_odd_names_stay_text(started):
    text, label = 'say: "it" #1', "a\nbackbone: evil\u2028#"
    records = started(
        "t.csv", table([[text, label, "x\ny: z"], *([f"box {n} here", "'*&"[n % 3], n] for n in range(30))])
    )
    assert [(r.state, *(q.label for q in r.questions.values())) for r in records[:2]] == [
        ("box 0 here", "'"),
        ("box 1 here", "*"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("text,channel,owner\n" + "box 1 here,web,Ada\nbox 2 here,app,Bo\n" * 9, "no labels.*'channel'"),
        ("a,b\n1,2\n3,4\n", "--text"),
        ("text,n\n" + "".join(f"box {n} here,{n}\n" for n in range(30)), "--label"),
        ("text,label\ncafé au lait,a\n".encode("cp1252"), "`encoding`"),
    ],
)
def test_what_it_cannot_guess_it_asks_for(started, content, message):
    with pytest.raises(InputError, match=message):
        started("t.csv", content)


def test_a_label_may_have_braces_in_its_name_and_marks_for_gaps(started):
    rows = [[f"box {n} here", ["a", "b", "#N/A", "\\N"][n % 4]] for n in range(8)]
    records = started("t.csv", table([["text", "team {1}"], *rows]), labels=["team {1}"])
    assert [record.questions["team_1"].label for record in records] == list("abab")


def test_text_and_label_may_be_paths_into_lists(started):
    rows = [
        {"parts": [{"says": "hello"}, {"says": f"box {n}"}], "votes": ["x", "ab"[n % 2]]} for n in range(6)
    ]
    records = started("t.json", json.dumps(rows), texts=["parts.1.says"], labels=["votes.1"])
    assert [(r.state, r.questions["votes"].label) for r in records[:2]] == [("box 0", "a"), ("box 1", "b")]
    with pytest.raises(InputError, match=r"no row has a value at 'votes\.2'"):
        started("t.json", json.dumps(rows), labels=["votes.2"])


def start_recipe(tmp_path, name, content):
    write_files(tmp_path, {name: content})
    (tmp_path / "recipe.yaml").write_text(starter_recipe(str(tmp_path / name)))
    return load_recipe(tmp_path / "recipe.yaml")


@pytest.mark.parametrize(
    ("text", "backbone"),
    [
        ("Where is my parcel? It is late", SMALL_ENCODER),
        ("Printer jam, floor", SMALL_ENCODER),
        ("The café in Zürich was closed", SMALL_ENCODER),
        ("Mein Paket ist nicht angekommen", MULTILINGUAL_ENCODER),
        ("No he recibido mi paquete", MULTILINGUAL_ENCODER),
        ("Моя посылка не пришла", MULTILINGUAL_ENCODER),
        ("我的包裹还没到", MULTILINGUAL_ENCODER),
        pytest.param("Where is my parcel? " * 80, SMALL_ENCODER, id="long"),
    ],
)
def test_the_backbone_suits_the_texts(tmp_path, text, backbone):
    rows = [[f"{text} {n}", "ab"[n % 2]] for n in range(40)]
    recipe = start_recipe(tmp_path, "t.csv", table([["text", "team"], *rows]))
    assert recipe.backbone == recipe.baseline == backbone
    assert recipe.splits.stratify and recipe.splits.cross_validate


@pytest.mark.parametrize(
    ("family", "layout", "expected"),
    [("bert", None, ("head", 0)), ("bert", "joint", ("lora", 0.15)), ("llama", None, ("lora", 0.15))],
)
def test_a_starter_recipe_suits_any_backbone_in_place_of_its_own(
    tmp_path, backbone_of, family, layout, expected
):
    recipe = start_recipe(tmp_path, "t.csv", table([HEADER, *TICKETS]))
    recipe = recipe.for_model(describe_backbone(str(backbone_of(family)), layout=layout)[0])
    assert (recipe.train.stages[0].tune, recipe.splits.calibration) == expected


@pytest.mark.parametrize("varies", [False, True])
def test_records_whose_questions_vary_get_a_causal_model(tmp_path, varies):
    records = [
        {
            "state": f"box {n}",
            "questions": {"q": {"type": "noul", "instructions": f"Is it {n * varies}?", "label": True}},
        }
        for n in range(40)
    ]
    recipe = start_recipe(tmp_path, "t.jsonl", "\n".join(map(json.dumps, records)))
    assert (recipe.backbone, recipe.splits.stratify) == (
        SMALL_BACKBONE if varies else SMALL_ENCODER,
        not varies,
    )
