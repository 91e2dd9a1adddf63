"""The docs against the code. Their examples that need an endpoint run in serve/test_endpoint.py."""

import re
import shlex

import click
import pytest

from branchwise.contract.schema import validated
from branchwise.formats.yaml import parse_yaml
from branchwise.lifecycle.calibrate import CostsFile
from branchwise.lifecycle.policy import load_policy
from branchwise_cli.commands.cluster import SUBMITTED
from branchwise_cli.main import branchwise
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.source import Source
from branchwise_pipelines.recipe.training import Train
from pages import PAGES, ROOT, blocks

ALL_TEXT = "\n".join(page.read_text() for page in PAGES)


def commands(group=branchwise, words=()):
    for name, command in group.commands.items():
        is_group = isinstance(command, click.Group)
        yield from commands(command, (*words, name)) if is_group else [((*words, name), command)]


def parse(words):
    """As far as it can go without the files that it names."""
    ((name, command),) = ((name, own) for name, own in commands() if tuple(words[: len(name)]) == name)
    given, extra, _ = command.make_parser(click.Context(command, **command.context_settings)).parse_args(
        words[len(name) :]
    )
    assert not extra
    for parameter in command.params:
        assert (
            not parameter.required or parameter.envvar or isinstance(given.get(parameter.name), str | tuple)
        )
    if name == ("submit",):
        first, *rest = given["arguments"]
        parse(["models"] * (first == "promote") + ["run"] * (first not in SUBMITTED) + [first, *rest])


def test_every_command_shown_is_one_that_the_program_takes():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    shown = [found[1] for line in lines if (found := re.match(r"\s*(?:\w+=\S+ )?branchwise ([^>]*)", line))]
    assert len(shown) > 40
    for line in shown:
        parse(shlex.split(line, comments=True))
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", ALL_TEXT, re.MULTILINE)) <= set(targets)


def test_every_command_flag_and_recipe_key_is_documented():
    reference = (ROOT / "docs/reference.md").read_text()
    for words, command in commands():
        assert f"`{' '.join(words)} " in reference or f"`{' '.join(words)}`" in reference
        for option in (own for own in command.params if isinstance(own, click.Option)):
            assert re.search(rf"{option.opts[0]}(?![\w-])", ALL_TEXT), (words, option.opts)
    keys = {*Recipe.model_fields, *Source.model_fields, *Train.model_fields}
    assert {key for key in keys if not re.search(rf"`{key}[`.:]", ALL_TEXT)} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    assert links
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_recipes_costs_and_policy_shown_are_valid(tmp_path):
    shown = [
        (text, parse_yaml(text, page.name))
        for page in PAGES
        for text in blocks(page, "yaml")
        if not text.startswith("files:")
    ]
    rest = {"name": "a", "sources": [{"files": "a.jsonl"}]}
    recipes = [own for _, own in shown if own.keys() <= Recipe.model_fields.keys()]
    assert len(recipes) > 7
    for own in recipes:
        validated(Recipe, rest | own)
    validated(CostsFile, parse_yaml(blocks(ROOT / "docs/thresholds.md", "yaml")[0], "costs"))
    (tmp_path / "policy.yaml").write_text(blocks(ROOT / "docs/promotion.md", "yaml")[0])
    assert load_policy(tmp_path / "policy.yaml") != load_policy()


def test_the_python_example_prints_a_probability(backbone, capsys):
    (code,) = blocks(ROOT / "docs/reference.md", "python")
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(backbone)), {})
    assert 0 < float(capsys.readouterr().out) < 1
