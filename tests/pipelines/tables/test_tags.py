"""A cell of several labels gives a Noul for each, and is never one option or a silent no."""

import json

import pytest

from branchwise import InputError
from branchwise.contract.schema import validated
from branchwise_pipelines.recipe.schema import Recipe
from shown import make_recipe, make_records, shown, start_records, table

TAGS = ["billing", "login", "shipping"]
SETS = [["billing"], ["login"], ["shipping"], ["shipping", "billing"], ["billing", "login"], ["login"]] * 2
TRUTH = [[tag in tags for tag in TAGS] for tags in SETS]


def vector(tags):
    return [int(tag in tags) for tag in TAGS]


SPELLINGS = {
    **{
        f"parted by {sign!r}": sign.join
        for sign in [";", ", ", "|", "#", " / ", "+", "\n", "::", " ", ";#", " and "]
    },
    "JSON": json.dumps,
    "Python": repr,
    "a tuple": lambda tags: repr(tuple(tags)),
    "two separators": lambda tags: ";,"["login" in tags].join(tags),
    "a taxonomy": lambda tags: json.dumps([{"taxonomy": [[tag] for tag in tags]}]),
    "numpy": lambda tags: repr(tags).replace(",", ""),
    "Postgres": lambda tags: f"{{{','.join(tags)}}}",
    "Label Studio's CSV": lambda tags: json.dumps({"choices": tags}) if len(tags) > 1 else tags[0],
    "a vector": lambda tags: json.dumps(vector(tags)),
    "a vector as a tuple of texts": lambda tags: repr(tuple(map(str, vector(tags)))),
    "numpy's vector": lambda tags: f"[{' '.join(f'{bit}.' for bit in vector(tags))}]",
}


def make_csv(spell):
    return table([["text", "topics"], *([f"box {n} is here", spell(tags)] for n, tags in enumerate(SETS))])


def labels(records):
    return [[question.label for question in record.questions.values()] for record in records]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_init_asks_of_each_tag(tmp_path, spelling):
    assert labels(start_records(tmp_path, {"t.csv": make_csv(SPELLINGS[spelling])})) == TRUTH


@pytest.mark.parametrize(
    "spell",
    [
        list,
        vector,
        lambda tags: {"choices": tags} if tags[1:] else tags[0],
        lambda tags: [{"name": tag} for tag in tags],
    ],
)
def test_init_asks_of_each_tag_in_a_list(tmp_path, spell):
    rows = [{"text": f"box {n} is here", "labels": spell(tags)} for n, tags in enumerate(SETS)]
    assert labels(start_records(tmp_path, {"t.json": json.dumps(rows)})) == TRUTH


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    "question", [{"type": "choice"}, {"type": "noul", "instructions": "Billing?", "positive": "billing"}]
)
def test_a_recipe_that_overlooks_them_is_right_or_is_told(tmp_path, caplog, spelling, question):
    source = {"state": "text", "questions": {"q": question | {"label": "topics"}}}
    try:
        records = make_records(tmp_path, {"t.csv": make_csv(SPELLINGS[spelling])}, source)
        said = "right" if labels(records) == [row[:1] for row in TRUTH] else caplog.text
    except InputError as error:
        said = str(error)
    assert said == "right" or "`tags`" in said or "`label_separator`" in said


@pytest.mark.parametrize(
    "options",
    [
        ["card/lost", "card/stolen", "card", "loan/late"],
        ["north", "east", "north-east"],
        ["good", "very good"],
    ],
)
def test_a_name_with_a_sign_in_it_is_one_option(tmp_path, caplog, options):
    rows = [[f"box {n} is here", option] for n, option in enumerate(options * 3)]
    records = start_records(tmp_path, {"t.csv": table([["text", "topic"], *rows])})
    assert labels(records) == [[option] for _, option in rows] and not caplog.text


def test_the_questions_are_named_for_their_tags_and_survive_being_stored(tmp_path):
    question = {"label": "topics", "tags": ["billing", "log_in"], "instructions": "About {tag}?"}
    source = {"state": "text", "questions": {"about": question}}
    recipe = make_recipe(
        tmp_path, {"t.jsonl": '{"text": "a", "topics": [0, 1]}\n{"text": "b", "topics": []}'}, source
    )
    first, second = shown(validated(Recipe, recipe.model_dump()))
    asked = {name: (q.instructions, q.label) for name, q in first.questions.items()}
    assert asked == {"about_billing": ("About billing?", False), "about_log_in": ("About log in?", True)}
    assert labels([second]) == [[False, False]]


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"type": "choice"}, "needs `type: noul`"),
        ({"instructions": "Is it?"}, r"need \{tag\}"),
        ({"tags": ["a", "A"]}, "each once"),
        ({"tags": ["a", "b"]}, "a vector of 3"),
    ],
)
def test_a_mistake_with_tags_is_named(tmp_path, question, message):
    source = {"state": "text", "questions": {"q": {"label": "topics", "tags": TAGS} | question}}
    with pytest.raises(InputError, match=message):
        make_records(tmp_path, {"t.csv": make_csv(SPELLINGS["a vector"])}, source)


def test_tags_that_always_come_in_pairs(tmp_path):
    pairs = [f"{team};{plan}" for team in ("billing", "login") for plan in ("free", "paid")] * 2
    records = start_records(
        tmp_path,
        {"t.csv": table([["text", "topics"], *([f"box {n} here", cell] for n, cell in enumerate(pairs))])},
    )
    assert labels(records)[1] == [True, False, False, True]


def test_tags_that_no_row_has_are_remarked_on(tmp_path, caplog):
    source = {"state": "text", "questions": {"q": {"label": "topics", "tags": TAGS}}}
    make_records(tmp_path, {"t.csv": make_csv(lambda tags: [2 + TAGS.index(tag) for tag in tags])}, source)
    assert "no row that was read has any of the `tags`" in caplog.text
