import gc
import json
import random
import shutil
import subprocess
import sys

import pandas
import pytest
import torch

from answers import save_encoder_checkpoint
from branchwise import Decider, InputError, Request, Response
from branchwise.artifacts import weights
from branchwise.artifacts.checkpoint import Checkpoint
from branchwise.formats.manifest import Calibration, Manifest
from branchwise.pyfunc import _Model
from tiny import numbers, random_model, random_requests, render

TEMPERATURE = 1.7


@pytest.fixture(scope="module")
def model(backbone):
    return random_model(backbone)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    calibration = Calibration(temperature=TEMPERATURE, questions=10)
    manifest = Manifest(name="tiny", spec=model.spec, weights="adapter", calibration=calibration)
    weights.save(model, manifest, [3, -5], folder)
    return folder


@pytest.fixture(scope="module")
def decider(folder):
    return Decider.load(folder)


def test_a_reloaded_checkpoint_gives_the_same_answers_at_its_temperature(model, decider):
    requests = random_requests(0)
    with torch.no_grad():
        expected = (model(render(model.renderer, requests)) / TEMPERATURE).softmax(-1)
    answers = [
        answer for response in decider.decide_many(requests) for answer in response["answers"].values()
    ]
    for answer, row in zip(answers, expected.tolist(), strict=True):
        wanted = row[1:2] if answer["type"] == "noul" else row[: len(answer["probabilities"])]
        assert numbers(answer) == pytest.approx(wanted, abs=1e-5)


def test_a_checkpoint_holds_only_safetensors_and_json(folder):
    assert {path.suffix for path in folder.rglob("*") if path.is_file()} == {".json", ".safetensors"}
    assert Checkpoint(folder).trained_states() == {3, -5}


@pytest.mark.parametrize("seed", range(5))
def test_an_answer_ignores_its_id_its_siblings_their_order_and_its_pack_mates(folder, seed):
    rng, requests = random.Random(seed), random_requests(seed)
    together = Decider.load(folder).decide_many(requests)
    decider = Decider.load(folder)
    for request, response in zip(requests, together, strict=True):
        ids = rng.sample(list(request["questions"]), len(request["questions"]))
        reordered = decider.decide(request | {"questions": {key: request["questions"][key] for key in ids}})
        assert list(reordered["answers"]) == ids
        for key, question in request["questions"].items():
            alone = decider.decide({"state": request["state"], "questions": {"another id 🙂": question}})
            expected = pytest.approx(numbers(response["answers"][key]), abs=1e-5)
            assert numbers(alone["answers"]["another id 🙂"]) == expected
            assert numbers(reordered["answers"][key]) == expected


def test_an_answer_does_follow_its_state(decider):
    questions = {"q": {"type": "noul", "instructions": "is the box red"}}
    red, blue = decider.decide_many([{"state": s, "questions": questions} for s in ("red box", "blue box")])
    assert abs(red["answers"]["q"]["noul"] - blue["answers"]["q"]["noul"]) > 1e-3


def test_typed_requests_get_typed_responses(decider):
    (request,) = random_requests(1, count=1)
    response = decider.decide(Request.model_validate(request))
    assert isinstance(response, Response)
    assert list(response.answers) == list(request["questions"])
    assert decider.decide_many([]) == []


def test_a_bad_request_is_named_by_its_place_and_field(decider):
    with pytest.raises(InputError, match=r"requests\[1\]: questions.q.criteria"):
        decider.decide_many(
            [*random_requests(1, count=1), {"state": "", "questions": {"q": {"type": "choice"}}}]
        )


@pytest.mark.parametrize(
    "name",
    [
        "manifest.json",
        "head.safetensors",
        "tokenizer.json",
        "adapter/adapter_model.safetensors",
        "adapter/adapter_config.json",
    ],
)
@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_damaged_checkpoint_is_refused(folder, tmp_path, name, damage):
    path = shutil.copytree(folder, tmp_path / "copy") / name
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match="copy"):
        Decider.load(tmp_path / "copy")


def test_a_checkpoint_from_a_later_release_is_refused(folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "copy") / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match=r"format version 99.*upgrade"):
        Decider.load(path.parent)


def test_deciding_imports_no_ray_deepspeed_or_mlflow(folder):
    program = (
        f"import sys; sys.path[:0] = {sys.path!r}; import branchwise;"
        f"branchwise.Decider.load({str(folder)!r}).decide({random_requests(0, count=1)[0]!r});"
        "print(sorted({'ray', 'deepspeed', 'mlflow', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "['torch']"


@pytest.mark.parametrize("setting", [gc.disable, gc.enable])
def test_the_callers_garbage_collector_is_left_as_it_was(decider, setting):
    setting()
    try:
        decider.decide_many(random_requests(0))
        assert gc.isenabled() == (setting is gc.enable)
    finally:
        gc.enable()


def test_garbage_is_collected_while_the_callers_generator_and_the_engine_run(backbone_of, tmp_path):
    decider = Decider.load(save_encoder_checkpoint(tmp_path, backbone_of("bert"), "apart"))
    compute, seen = decider._engine.logits, []

    def watch(value):
        seen.append(gc.isenabled())
        return value

    decider._engine.logits = lambda rendered: compute(watch(rendered))
    decider.decide_many(map(watch, ["a red box"]))
    decider.decide_many(pandas.Series(["a red box"]))
    assert seen == [True] * 3


def test_a_series_with_no_text_left_gives_the_usual_columns(backbone_of, tmp_path):
    decider = Decider.load(save_encoder_checkpoint(tmp_path, backbone_of("bert"), "apart"))
    texts = pandas.Series(["a red box", None], index=[7, 2])
    whole, empty, missing = (decider.decide_many(part) for part in (texts, texts[:0], texts[1:]))
    assert (list(empty.columns), len(empty)) == (list(whole.columns), 0)
    assert missing.loc[2, "error"] == whole.loc[2, "error"] is not None


def test_mlflows_model_takes_the_frames_that_a_decider_takes(backbone_of, tmp_path):
    folder = save_encoder_checkpoint(tmp_path, backbone_of("bert"), "apart")
    frame = pandas.DataFrame({"message": ["a red box", "a small one"]})
    assert _Model(str(folder)).predict(frame).equals(Decider.load(folder).decide_many(frame))
