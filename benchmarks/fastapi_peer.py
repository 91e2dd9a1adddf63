"""A FastAPI server over ONNX Runtime in int8 and a regression. It runs in the runtimes' environment.

It encodes together all the requests that wait. `/N` does so in passes of at most N tokens.
"""

import asyncio
import os
import signal
import socket
import sys
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Response
from pydantic import BaseModel
from pydantic_core import to_json

from runtime_peers import ONNX, Classifier, Texts, load_onnx, read_heads

BATCH_TOKENS = (64, 128, 256)
# uvloop accepts one connection a turn from each descriptor, and a turn here lasts a whole batch.
ACCEPTS_A_TURN = 32


class Message(BaseModel):
    state: str


def add_route(app: FastAPI, classifier: Classifier, is_inline: bool) -> None:
    """A worker with one core computes on its loop, since a thread would only take turns with that."""
    intents = classifier.heads["category"].answers
    waiting: list[tuple[str, asyncio.Future[bytes]]] = []
    running: set[asyncio.Task[None]] = set()

    def classify(states: list[str]) -> list[bytes]:
        chances = classifier(states)["category"]
        return [
            to_json({"choice": intents[best], "probabilities": dict(zip(intents, row, strict=True))})
            for best, row in zip(chances.argmax(1).tolist(), chances.tolist(), strict=True)
        ]

    async def drain() -> None:
        while waiting:
            states, futures = map(list, zip(*waiting, strict=True))
            waiting.clear()
            answers = classify(states) if is_inline else await asyncio.to_thread(classify, states)
            for future, answer in zip(futures, answers, strict=True):
                future.set_result(answer)
        running.clear()

    @app.post(f"/{classifier.batch_tokens}")
    async def decide(message: Message) -> Response:
        own = asyncio.get_running_loop().create_future()
        waiting.append((message.state, own))
        if not running:
            running.add(asyncio.create_task(drain()))
        return Response(await own, media_type="application/json")


def serve(port: int, folder: Path, streams: int, threads: int) -> None:
    texts, heads = Texts(folder.parent), read_heads(ONNX, folder)
    encode = load_onnx(folder.parent / "int8.onnx", streams, threads)
    app = FastAPI(openapi_url=None)
    for tokens in BATCH_TOKENS:
        add_route(app, Classifier(texts, heads, encode, batch_tokens=tokens), is_inline=threads == 1)
    listening = socket.create_server(("127.0.0.1", port), reuse_port=True)
    copies = [listening.dup() for _ in range(ACCEPTS_A_TURN)]
    uvicorn.Server(uvicorn.Config(app, log_level="error", access_log=False)).run(copies)


def main() -> None:
    port, workers, streams, threads = map(int, sys.argv[1:5])
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    children = []
    for _ in range(workers):
        children.append(os.fork())
        if not children[-1]:
            serve(port, Path(sys.argv[5]), streams, threads)
            return
    signal.signal(signal.SIGTERM, lambda *_: [os.kill(child, signal.SIGTERM) for child in children])
    for child in children:
        os.waitpid(child, 0)


if __name__ == "__main__":
    main()
