"""The docs against the code.

Examples that need an endpoint run in serve/test_endpoint.py, and the tutorial in scenarios/test_tutorial.py.
"""

import re
import runpy
import shlex
from types import SimpleNamespace

import click
import pytest

from branchwise.contract.records import Record
from branchwise.contract.schema import validated
from branchwise.formats.yaml import parse_yaml
from branchwise.lifecycle.costs import CostsFile
from branchwise.lifecycle.policy import load_policy
from branchwise_cli.commands.cluster import SUBMITTED
from branchwise_pipelines.recipe.schema import Recipe
from pages import PAGES, ROOT, blocks

DOCS = ROOT / "docs"
ALL_TEXT = "\n".join(page.read_text() for page in PAGES)

generate = SimpleNamespace(**runpy.run_path(str(DOCS / "generate.py")))
COMMANDS = dict(generate.commands())


def parse(words):
    """Parses a command line as far as it can go without the files that it names."""
    (name,) = (name for name in COMMANDS if words[: len(name.split())] == name.split())
    command = COMMANDS[name]
    parser = command.make_parser(click.Context(command, **command.context_settings))
    given, extra, _ = parser.parse_args(words[len(name.split()) :])
    assert not extra
    for parameter in command.params:
        if parameter.required and not parameter.envvar:
            assert isinstance(given.get(parameter.name), str | tuple), words
    if name == "submit":
        first, *rest = given["arguments"]
        if first == "promote":
            parse(["models", first, *rest])
        else:
            parse([first, *rest] if first in SUBMITTED else ["run", first, *rest])


def test_every_command_shown_is_one_that_the_program_takes():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    pattern = r"(?:^\s*(?:\w+=\S+ )?|\| )branchwise ([^>]*)"
    shown = [match[1] for line in lines if (match := re.search(pattern, line))]
    assert len(shown) > 40
    for line in shown:
        parse(shlex.split(line, comments=True))
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", ALL_TEXT, re.MULTILINE)) <= set(targets)


def test_the_generated_pages_are_current():
    written = {page.name: page.read_text() for page in generate.FOLDER.iterdir()}
    assert written == generate.pages(), "Run python docs/generate.py."


def test_every_key_has_a_description():
    assert generate.undescribed_keys() == set()


def test_every_flag_is_documented_under_its_own_command():
    sections = (DOCS / "reference/commands.md").read_text().split("\n## ")[1:]
    get_text = dict(section.split("\n", 1) for section in sections)
    assert get_text.keys() == COMMANDS.keys()
    for name, command in COMMANDS.items():
        options = [option for option in command.params if isinstance(option, click.Option)]
        rows = re.findall(r"^\| `(?:-\w, )?(--[\w-]+)", get_text[name], re.MULTILINE)
        assert rows == [max(option.opts, key=len) for option in options if not option.hidden], name


def test_every_json_result_is_documented():
    with_json = {
        name for name, command in COMMANDS.items() if any("--json" in p.opts for p in command.params)
    }
    assert with_json - {"decide", "jobs logs"} == generate.RESULTS.keys()
    for name, results in generate.RESULTS.items():
        pinned = ROOT / "tests/pins/json" / f"{name.replace(' ', '-')}.txt"
        if pinned.exists():
            printed = set(re.findall(r"^\w+", pinned.read_text(), re.MULTILINE))
            assert printed <= results[0].model_fields.keys(), name


def test_every_flag_that_a_page_names_exists():
    flags = {flag for command in COMMANDS.values() for option in command.params for flag in option.opts}
    assert set(re.findall(r"`(--[a-z-]+)", ALL_TEXT)) <= flags | {"--help"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    assert links
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_every_yaml_example_is_valid(tmp_path):
    (policy,) = blocks(DOCS / "promotion.md", "yaml")
    (tmp_path / "policy.yaml").write_text(policy)
    assert load_policy(tmp_path / "policy.yaml") != load_policy()
    (costs,) = blocks(DOCS / "thresholds.md", "yaml")
    validated(CostsFile, parse_yaml(costs, "costs"))

    recipes = [text for page in PAGES for text in blocks(page, "yaml") if text != policy]
    assert len(recipes) > 7
    for text in recipes:
        validated(Recipe, {"name": "a", "sources": [{"files": "a.jsonl"}]} | parse_yaml(text, "recipe"))


def test_the_labelled_record_shown_is_valid():
    (record,) = blocks(DOCS / "data.md", "json")
    Record.model_validate_json(record)


def test_the_python_example_prints_a_probability(backbone, capsys):
    (code,) = blocks(DOCS / "reference.md", "python")
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(backbone)), {})
    assert 0 < float(capsys.readouterr().out) < 1
