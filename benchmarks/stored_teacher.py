"""Teachers whose answers are computed once and stored, and an endpoint on loopback that gives them.

python benchmarks/stored_teacher.py PORT FILE
"""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from aiohttp import web
from pydantic_core import to_json

Answers = dict[str, dict[str, Any]]
"""By state, and then by question id."""

AT_A_TIME = 64


def read_answers(file: Path) -> Answers:
    return dict(map(json.loads, file.read_text().splitlines())) if file.is_file() else {}


def store_answers(
    file: Path, states: Sequence[str], questions: dict[str, Any], load: Callable[[], Any]
) -> Answers:
    """Has the `Decider` that `load` returns answer the states that the file lacks."""
    known = read_answers(file)
    lacking = [state for state in dict.fromkeys(states) if state not in known]
    decider = load() if lacking else None
    for start in range(0, len(lacking), AT_A_TIME):
        own = lacking[start : start + AT_A_TIME]
        responses = decider.decide_many([{"state": state, "questions": questions} for state in own])
        with file.open("a") as out:
            for state, response in zip(own, responses, strict=True):
                answers = {
                    name: {key: value for key, value in answer.items() if not key.startswith("x_")}
                    for name, answer in response["answers"].items()
                }
                out.write(f"{json.dumps([state, answers])}\n")
    return read_answers(file)


def change_mind(answer: dict[str, Any]) -> dict[str, Any]:
    """Gives a fifth of a Choice's options, and so about a fifth of the rows, to the option after each."""
    names = list(answer["probabilities"])
    moved = {
        name: names[(place + 1) % len(names)] if place % 5 == 0 else name for place, name in enumerate(names)
    }
    chances = dict.fromkeys(names, 0.0)
    for name, chance in answer["probabilities"].items():
        chances[moved[name]] += chance
    return answer | {"probabilities": chances, "choice": max(chances, key=chances.__getitem__)}


def serve(file: Path, port: int) -> None:
    """A POST to /change makes it change its mind. /counts gives its calls and questions so far."""
    known = read_answers(file)
    counts = {"calls": 0, "questions": 0, "has_changed": False}

    async def decide(request: web.Request) -> web.Response:
        body = json.loads(await request.read())
        answers = {name: known[body["state"]][name] for name in body["questions"]}
        if counts["has_changed"]:
            answers = {name: change_mind(answer) for name, answer in answers.items()}
        counts["calls"] += 1
        counts["questions"] += len(answers)
        usage = {"input_tokens": 1, "output_tokens": 0}
        return web.Response(
            body=to_json({"model": "teacher-1", "answers": answers, "usage": usage}),
            content_type="application/json",
        )

    async def report(request: web.Request) -> web.Response:
        counts["has_changed"] |= request.path == "/change"
        return web.json_response(counts)

    app = web.Application()
    app.add_routes(
        [web.post("/v1/systemone", decide), web.get("/counts", report), web.post("/change", report)]
    )
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None)


if __name__ == "__main__":
    serve(Path(sys.argv[2]), int(sys.argv[1]))
