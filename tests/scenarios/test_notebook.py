"""The example notebook, executed by a real kernel on the pretrained encoder that it names."""

import ast
import shutil

import nbformat
import pytest
from nbclient import NotebookClient

from pages import ROOT

pytestmark = pytest.mark.slow

AGAIN = """
try:
    branchwise.run("notebook.yaml", "sources.0.questions.team.label=queue")
except branchwise.InputError as error:
    message = str(error)
message, branchwise.run("notebook.yaml", "baseline=null").model
"""


def test_the_notebook_trains_and_answers_and_can_train_again(tmp_path, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_HOME", str(tmp_path / "home"))
    shutil.copy(ROOT / "docs/tickets.csv", tmp_path)
    notebook = nbformat.read(ROOT / "docs/notebook.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell(AGAIN))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    summary, accuracies, team, table, again = (each.data["text/plain"] for each in outputs if "data" in each)
    assert "team: It handles" in summary and "passes the gate" in summary
    assert ast.literal_eval(accuracies)["team"] > 0.9
    assert ast.literal_eval(team)["choice"] == "billing"
    assert "team.top_probability" in table and "ticket_id" in table
    message, model = ast.literal_eval(again)
    assert "'queue'" in message and model == "models:/notebook/2"
    assert any("Fitting 2 questions" in each.get("text", "") for each in outputs)
