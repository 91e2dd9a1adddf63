"""The command's help, and the keys of each `--json`. Those that need an endpoint are pinned beside one."""

import json
import subprocess
import sys

import pytest

from archives import ARCHIVES, stored_request, unpacked
from calling import command
from pinning import assert_pinned_json, pinned_text

# In order: the later ones change the registry and the log.
COMMANDS = {
    "decide": "decide models:/boxes/1 request.json",
    "ingest": "ingest recipe.yaml",
    "evaluate": "evaluate models:/boxes/1 boxes.csv --report report --letter-questions 20",
    "check": "check models:/boxes/1",
    "score": "score models:/boxes/1 boxes.csv --out scores",
    "models-list": "models list",
    "models-show": "models show models:/boxes/1",
    "models-compare": "models compare models:/boxes/1 models:/boxes/2",
    "clean": "clean",
    "models-history": "models history boxes",
    "models-export": "models export models:/boxes/1 another-export",
    "models-import": "models import another-export",
    "models-canary": "models canary models:/boxes/2 --share 0.5 --force --reason pinned",
    "models-canary-stop": "models canary boxes --stop",
    "models-promote": "models promote models:/boxes/2 --force --reason pinned",
    "models-rollback": "models rollback boxes",
    "calibrate": "calibrate models:/boxes/1 boxes.csv",
    "thresholds": "thresholds models:/boxes/1 boxes.csv costs.yaml --error-rate 0.5 --dry-run",
    "serve-print-config": "serve models:/boxes@champion --print-config",
    "feedback-add": "feedback add log outcomes.csv",
    "feedback-report": "feedback report log",
    "feedback-records": "feedback records log --out live",
    "feedback-estimate": "feedback estimate log models:/boxes/2",
    "feedback-erase": f"feedback erase log req_06b2fa1b1{'1' * 23}",
}


# In a process of its own, since click keeps the help option of the first context that a command meets.
EVERY_HELP = """
import click
from branchwise_cli.main import branchwise

def help_of(command, parent=None):
    context = click.Context(command, parent, command.name, terminal_width=110, **command.context_settings)
    yield command.get_help(context)
    for _, inner in sorted(getattr(command, "commands", {}).items()):
        yield from help_of(inner, context)

print(*help_of(branchwise), sep="\\n\\n")
"""


def test_every_help():
    text = subprocess.run(
        [sys.executable, "-c", EVERY_HELP], capture_output=True, text=True, check=True
    ).stdout
    assert text == pinned_text("help.txt", text)


@pytest.fixture(scope="module")
def root(cluster, tmp_path_factory):
    with unpacked(ARCHIVES / "version-1.tar.xz", tmp_path_factory.mktemp("pins")) as root:
        (root / "request.json").write_text(json.dumps(stored_request(root)))
        (root / "outcomes.csv").write_text(f"request_id,question,label\nreq_06b2fa1b1{'0' * 23},colour,red\n")
        yield root


@pytest.mark.parametrize("name", COMMANDS)
def test_the_keys_of_a_result(root, capsys, name):
    assert_pinned_json(name, command(capsys, *COMMANDS[name].split()))
