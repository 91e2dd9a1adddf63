"""Which of a local teacher's stored answers still hold. test_teaching.py runs such a teacher."""

import json
import shutil

from safetensors.torch import load_file, save_file

from branchwise.artifacts.checkpoint import RECIPE
from branchwise.contract.records import Record
from branchwise.formats.teacher_answers import TeacherAnswer
from branchwise.loading.resolve import fetch_model
from branchwise_pipelines.recipe.teaching import Teacher
from branchwise_pipelines.teacher.answerer import StoredAnswer
from branchwise_pipelines.teacher.model import ModelTeacher
from toy_task import QUESTIONS


def test_a_folders_answers_are_kept_by_its_content(backbone, tmp_path):
    folder = shutil.copytree(backbone, tmp_path / "tuned")
    settings = Teacher(model=f"base:{folder}")
    before = ModelTeacher(settings).key
    file = folder / "model.safetensors"
    file.touch()
    assert ModelTeacher(settings).key == before
    save_file({name: weights + 1 for name, weights in load_file(file).items()}, file, {"format": "pt"})
    assert ModelTeacher(settings).key != before


def test_only_a_model_for_any_question_teaches_what_it_never_trained_on(trained, backbone, tmp_path):
    def ignored(model):
        return ModelTeacher(Teacher(model=str(model))).settings.ignore_warnings

    general = shutil.copytree(fetch_model(trained["model"]).checkpoint.folder, tmp_path / "general")
    recipe = json.loads((general / RECIPE).read_bytes())
    recipe["sources"].append(recipe["sources"][0] | {"task": "unseen"})
    recipe.setdefault("splits", {})["held_out_tasks"] = ["unseen"]
    (general / RECIPE).unlink()
    (general / RECIPE).write_text(json.dumps(recipe))
    assert ignored(trained["model"]) == []
    assert ignored(f"base:{backbone}") == ["untrained_question"]
    assert ignored(general) == ["novelty", "off_topic", "untrained_option", "untrained_question"]


def test_guesses_that_were_stored_without_their_warnings_are_asked_again(trained):
    def stored(key, state, question, warnings=None):
        record = Record(state=state, questions={"q": question | {"taught_by": "nobody"}})
        answer = TeacherAnswer(key=key, teacher="", probabilities=[0, 1], warnings=warnings, time=0)
        return StoredAnswer(record, "q", answer)

    new = {"type": "noul", "instructions": "is it heavy"}
    answers = [
        stored("sound", "the small red round", QUESTIONS["round"]),
        stored("new question", "the small red round", new),
        stored("strange state", "совсем другой текст", QUESTIONS["round"]),
        stored("recorded", "the small red round", new, ["untrained_question"]),
    ]
    teacher = ModelTeacher(Teacher(model=trained["model"]))
    assert teacher.find_outdated(answers, 0) == {"new question", "strange state"}
    trusted = ModelTeacher(Teacher(model=trained["model"], ignore_warnings="untrained_question"))
    assert trusted.find_outdated(answers, 0) == {"strange state"}
