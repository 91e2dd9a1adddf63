"""How far a student has taken over, as `/status` and the metrics show it."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from pydantic import BaseModel


class QuestionStatus(BaseModel):
    id: str
    key: str
    stage: str
    """`collecting`, `student`, `withdrawn` or `teacher`."""
    detail: str
    judged_by: str
    answers: int
    by_student: int
    share: float
    """The student's, of about the last 500 answers."""
    audited: int
    differed: int
    breaches: int


class Learning(BaseModel):
    teacher: str
    agreement: float
    state: str
    """`watching`, `training`, `switching` to the champion, `paused` by a rollback, or `waiting` to retry."""
    requests: int
    calls_saved: int
    questions: list[QuestionStatus]

    def collect(self) -> Iterator[Metric]:
        """`/metrics` needs no key, so a question goes by its hash, and not by an id that a caller chose."""
        saved = "Requests that never reached the teacher."
        yield CounterMetricFamily("branchwise_teacher_calls_saved", saved, self.calls_saved)
        figures = {
            "student_share": ("share", "Of a question's recent answers."),
            "student_answers": ("by_student", "Of a question, in all."),
            "audited_answers": ("audited", "Since the question's last breach."),
            "audited_differences": ("differed", "Among those."),
            "promise_breaches": ("breaches", "How often the question went back to the teacher."),
        }
        for name, (field, about) in figures.items():
            gauge = GaugeMetricFamily(f"branchwise_{name}", about, labels=["question"])
            for question in self.questions:
                gauge.add_metric([question.key], getattr(question, field))
            yield gauge
