"""`init` on rows with no labels."""

import json

import openpyxl
import pytest

from branchwise import InputError
from branchwise_cli.main import branchwise
from branchwise_pipelines.ingest.preview import first_records
from branchwise_pipelines.recipe.load import load_recipe

PLAIN = {"billing": None, "no": None, "01": None}
DESCRIBED = {"billing": "Bills, and refunds", "no": None, "01": "=x: {y}"}


@pytest.fixture
def init(tmp_path, capsys):
    rows = [
        f"{number},{('web', 'mail')[number % 2]},My parcel number {number} never came here"
        for number in range(40)
    ]
    (tmp_path / "inbox.csv").write_text("\n".join(["id,channel,message", *rows, "41,web,"]))

    def init(*options):
        branchwise(["init", str(tmp_path / "inbox.csv"), *map(str, options)], standalone_mode=False)
        (tmp_path / "recipe.yaml").write_text(capsys.readouterr().out)
        return load_recipe(tmp_path / "recipe.yaml")

    return init


def criteria(recipe):
    return recipe.sources[0].questions["intent"].criteria


def test_options_from_a_flag_give_a_recipe_with_a_teacher_that_reads_every_row(init):
    recipe = init("--options", "billing, no,01", "--question", "Which team: {x}?")
    assert criteria(recipe) == PLAIN and recipe.teacher.model.startswith("chat:")
    records = list(map(json.loads, first_records(recipe, 100)))
    assert len(records) == 40 and records[0]["state"].startswith("My parcel")
    assert records[0]["questions"]["intent"]["instructions"] == "Which team: {x}?"
    assert list(criteria(init("--options", "a, b", "--options", "c"))) == ["a, b", "c"]
    assert init("--options", "a,b", "--teacher", "http://127.0.0.1:9/v1/").teacher.url == "http://127.0.0.1:9"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "billing\r\n\r\n no \r\n01", PLAIN),
        ("a.txt", "\ufeffbilling: Bills, and refunds\nno\n01: =x: {y}\n", DESCRIBED),
        ("a.csv", "billing\nno\n01\n", PLAIN),
        (
            "a.csv",
            'Our intents\n\nIntent,Description\nbilling,"Bills, and refunds"\nno,\n01,=x: {y}\n',
            DESCRIBED,
        ),
        ("a.csv", "name;description\nbilling;Bills, and refunds\nno;\n01;=x: {y}\n", DESCRIBED),
        (
            "a.csv",
            'id,Description,Count,Label\n1,"Bills, and refunds",4,billing\n2,,5,no\n3,=x: {y},6,01',
            DESCRIBED,
        ),
        ("a.txt", "```\nbilling\nno\n01\n```", PLAIN),
        ("a.txt", "billing:\xa0Bills, and refunds\nno\n01\u202f: =x: {y}\n", DESCRIBED),
        ("a.txt", "billing\uff1aBills, and refunds\nno\n01\t=x: {y}\n", DESCRIBED),
        ("a.csv", "Our intents\nintent\nbilling\nno\n01\n", PLAIN),
        ("a.csv", "question\nanswer\npraise\n", dict.fromkeys(["question", "answer", "praise"])),
        ("a.csv", "late box\n\nlabel\n\npraise\n", dict.fromkeys(["late box", "label", "praise"])),
        ("a.csv", "name\nclass\npraise\n", dict.fromkeys(["name", "class", "praise"])),
        ("a.csv", "option\nanswer\npraise\n", dict.fromkeys(["answer", "praise"])),
        ("a.csv", "ask,Wants help\nanswer,Gives it\n", {"ask": "Wants help", "answer": "Gives it"}),
        ("a.csv", "answer,Gives some help\nask,Wants it\n", {"answer": "Gives some help", "ask": "Wants it"}),
        ("a.csv", "sep=,\n# Source: desk\nbilling\nno\n01\n", PLAIN),
        ("a.csv", "ask\nanswer,Reply\nthanks\n", {"ask": None, "answer": "Reply", "thanks": None}),
        ("a.json", json.dumps(DESCRIBED), DESCRIBED),
        ("a.yaml", "- billing\n- no\n- 01\n", PLAIN),
    ],
)
def test_options_come_from_a_file_however_it_is_typed(init, tmp_path, name, content, expected):
    (tmp_path / name).write_text(content, encoding="utf-8", newline="")
    assert criteria(init("--options-file", tmp_path / name)) == expected


@pytest.mark.parametrize("content", ["answer\nask\npraise", "label,A fault in the label\nask,Wants help"])
def test_a_first_row_that_may_be_an_option_is_never_dropped(init, tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match="may be a header or an option"):
        init("--options-file", tmp_path / "a.csv")


def test_options_come_from_a_workbook(init, tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["Label"], ["billing"], [], ["no"], ["01"]):
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    assert criteria(init("--options-file", tmp_path / "a.xlsx")) == PLAIN


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("a", "two or more"),
        ("a,b,A", "'A' is there twice"),
        (",".join(map(str, range(256))), "more than 255"),
    ],
)
def test_a_faulty_list_is_named(init, options, message):
    with pytest.raises(InputError, match=message):
        init("--options", options)


def test_with_neither_labels_nor_options_it_says_how_to_go_on(init):
    with pytest.raises(InputError, match="give --options"):
        init()
