"""What `mlflow.pyfunc.load_model` loads. Versions name this module, so it must keep its name."""

from pathlib import Path
from typing import Any

from branchwise.contract.json import load_json
from branchwise.decider import Decider
from branchwise.storage import checksums


class _Model:
    def __init__(self, folder: str) -> None:
        self._decider = Decider.load(folder)

    def predict(self, model_input: Any, params: Any = None) -> Any:
        """Answers what a `Decider` does, but gives a list for a DataFrame of requests."""
        if isinstance(model_input, dict | str):
            return self._decider.decide(model_input)
        if {"questions", "x_ask"} & set(getattr(model_input, "columns", ())):
            # A data frame writes a missing value as NaN.
            model_input = model_input.astype(object).where(model_input.notna(), None).to_dict("records")
            model_input = [
                {key: cell for key, cell in row.items() if cell is not None} for row in model_input
            ]
            for row in model_input:
                if isinstance(row.get("questions"), str):
                    row["questions"] = load_json(row["questions"])
        return self._decider.decide_many(model_input)


def _load_pyfunc(folder: str) -> _Model:
    checksums.verify(Path(folder), folder)
    return _Model(folder)
