"""What `mlflow.pyfunc.load_model` loads. Versions name this module, so it must keep its name."""

from pathlib import Path
from typing import Any

import pandas

from branchwise.contract.json import load_json
from branchwise.contract.requests import Request
from branchwise.decider import Decider
from branchwise.storage import checksums

_ASKING = {"questions", "x_ask"}


class _Model:
    def __init__(self, folder: str) -> None:
        self._decider = Decider.load(folder)

    def predict(self, model_input: Any, params: Any = None) -> Any:
        """Answers what a `Decider` does, but gives a list for a DataFrame of requests, and for JSON rows."""
        if isinstance(model_input, dict | str | Request):
            return self._decider.decide(model_input)
        if _is_rows(model_input):  # as MLflow's server hands over a table
            return _list_rows(self._decider.decide_many(pandas.DataFrame(model_input, dtype=object)))
        columns = set(getattr(model_input, "columns", ()))
        if "state" in columns and _ASKING & columns:
            model_input = [
                {key: cell for key, cell in row.items() if cell is not None}
                for row in _list_rows(model_input)
            ]
            for row in model_input:
                if isinstance(row.get("questions"), str):
                    row["questions"] = load_json(row["questions"])
        return self._decider.decide_many(model_input)


def _is_rows(given: Any) -> bool:
    if not (isinstance(given, list) and given):
        return False
    return all(isinstance(row, dict) and _ASKING.isdisjoint(row) for row in given)


def _list_rows(frame: pandas.DataFrame) -> list[dict[str, Any]]:
    """A DataFrame writes a missing value as NaN, which JSON lacks."""
    return list(frame.astype(object).where(frame.notna(), None).to_dict("records"))


def _load_pyfunc(folder: str) -> _Model:
    checksums.verify(Path(folder), folder)
    return _Model(folder)
