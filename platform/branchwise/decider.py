"""Answering requests in this process, without Ray."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from branchwise.artifacts.ref import FolderRef, parse_ref
from branchwise.contract.answers import Response, Wire
from branchwise.contract.json import is_unicode
from branchwise.contract.requests import Request
from branchwise.contract.schema import validated
from branchwise.decision.explain import require_explainable
from branchwise.errors import InputError, error_prefix
from branchwise.formats.onnx_export import ONNX_EXPORT
from branchwise.loading.large import loading_large, prepare_large
from branchwise.loading.loaded import LoadedModel, Prepared, collector_paused
from branchwise.loading.onnx import open_onnx
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.model.onnx import HEAD
from branchwise.model.spec import EngineSettings, Precision
from branchwise.storage.location import Location

if TYPE_CHECKING:
    from pandas import DataFrame


def _as_frame(given: Any) -> "DataFrame | None":
    pandas = sys.modules.get("pandas")  # whoever has a DataFrame has imported it
    if pandas and isinstance(given, pandas.Series):
        has_requests = any(isinstance(item, Request | dict) for item in given)
        is_texts = not has_requests or any(isinstance(item, str) for item in given)
        return given.to_frame() if is_texts else None
    return given if pandas and isinstance(given, pandas.DataFrame) else None


def _open(model: str | Path) -> ResolvedModel:
    ref = parse_ref(model)
    if isinstance(ref, FolderRef):
        location = Location.at(ref.folder)
        folder = Path(str(location))
        if location.is_path and any((folder / name).is_file() for name in (ONNX_EXPORT, HEAD)):
            return open_onnx(folder)
    if not find_spec("torch"):
        raise InputError(
            f"{model} is not a folder that `branchwise models export --onnx` wrote, and the small runtime "
            "reads nothing else."
        )
    return fetch_model(model)


class Decider:
    """A loaded model. A dict gives a dict, a `Request` a `Response`, and a DataFrame a DataFrame.

    A plain text is a state that is asked all the model's own questions, and gives a dict.
    """

    def __init__(self, model: ResolvedModel, settings: EngineSettings) -> None:
        self._model = model
        self._loaded = LoadedModel(model, settings)
        self._engine = self._loaded.engine

    @classmethod
    def load(
        cls, model: str | Path, *, precision: Precision = "auto", cache_mb: float | None = None
    ) -> "Decider":
        """Loads a folder, models:/NAME@ALIAS, models:/NAME/VERSION, chat:ID, hub:ID or base:ID.

        The folder is a checkpoint or an ONNX export. Unless given, `precision` is the one that `models
        optimize` chose, or else fp32 on CPU and bf16 on a GPU.
        `cache_mb=0` turns the prefix cache off.
        """
        settings = validated(EngineSettings, {"precision": precision, "cache_mb": cache_mb})
        resolved = _open(model)
        with loading_large(prepare_large(resolved, settings.precision)):
            return cls(resolved, settings)

    @property
    def questions(self) -> dict[str, Wire]:
        """The model's questions by id, each as a request would give it, with its `costs` if it has any."""
        return self._model.questions.listing()

    @overload
    def decide(self, request: Request) -> Response: ...
    @overload
    def decide(self, request: Wire | str) -> Wire: ...
    def decide(self, request: Request | Wire | str) -> Response | Wire:
        return self._answer([request], [self._prepare(request)])[0]

    @overload
    def decide_many(self, requests: Iterable[Request]) -> list[Response]: ...
    @overload
    def decide_many(self, requests: Iterable[Wire | str]) -> list[Wire]: ...
    @overload
    def decide_many(self, requests: "DataFrame") -> "DataFrame": ...
    def decide_many(self, requests: Any) -> Any:
        """Answers in order, sharing passes. Nothing is computed unless every request is valid.

        A DataFrame, or a Series of texts, is read as `branchwise score` reads a file. So it gives a
        DataFrame, in which a bad row only gets an `error`.
        """
        if isinstance(requests, str | Mapping | Request) or not isinstance(requests, Iterable):
            raise InputError(
                "Give decide_many a list of texts or requests, or a DataFrame. For one, use decide."
            )
        if (frame := _as_frame(requests)) is not None:
            from branchwise.scoring.frame import score_frame  # which needs pandas and Arrow

            return score_frame(self._loaded, frame)
        given = list(requests)
        prepared: list[Prepared] = []
        try:
            with collector_paused():
                prepared.extend(map(self._prepare, given))
        except InputError:
            with error_prefix(f"requests[{len(prepared)}]"):
                raise
        return self._answer(given, prepared)

    def _prepare(self, request: Request | Wire | str) -> Prepared:
        known = self._model.questions
        if isinstance(request, str):
            if not known.by_id:
                raise InputError(
                    "The model has no questions of its own. Give a dict with `state` and `questions`."
                )
            if is_unicode(request):
                return self._loaded.prepare(request, known.own)
            request = {"state": request, "x_ask": "all"}
        if not isinstance(request, Request | dict):
            kind = type(request).__name__
            raise InputError(
                f"must be a text, or a JSON object with a state and questions, and not of type {kind}."
            )
        typed = request if isinstance(request, Request) else validated(Request, request)
        questions = known.prepare_request(typed)
        if typed.x_explain:
            require_explainable([typed.state], len(questions.by_id))
        return self._loaded.prepare(typed.state, questions)

    def _answer(self, requests: Sequence[Any], prepared: Sequence[Prepared]) -> list[Any]:
        responses = self._loaded.respond(prepared)
        for row, request in enumerate(requests):
            if not isinstance(request, str) and (fields := dict(request)).get("x_explain"):
                responses[row] = self._loaded.explain(fields["state"], prepared[row][1], responses[row])
        pairs = zip(requests, responses, strict=True)
        with collector_paused():
            return [
                Response.model_validate(wire) if isinstance(one, Request) else wire for one, wire in pairs
            ]
