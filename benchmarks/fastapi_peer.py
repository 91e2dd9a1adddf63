"""A FastAPI server over sentence-transformers and a regression. It runs in the peers' environment.

`/each` encodes a request by itself, as most such servers do. `/batched` encodes all that wait together.
"""

import asyncio
import sys
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

from encoder_peers import read


class Message(BaseModel):
    state: str


class Answer(BaseModel):
    choice: str
    probabilities: dict[str, float]


def server(backbone: str, rows: Path) -> FastAPI:
    encoder = SentenceTransformer(backbone)
    texts, labels = read(rows)
    regression = LogisticRegression().fit(encoder.encode(texts[::10]), labels[::10])
    intents = regression.classes_.tolist()
    waiting: list[tuple[str, asyncio.Future[Answer]]] = []
    one_batch_at_a_time = asyncio.Lock()
    app = FastAPI()

    def classify(states: list[str]) -> list[Answer]:
        chances = regression.predict_proba(encoder.encode(states, normalize_embeddings=True))
        return [
            Answer(choice=intents[row.argmax()], probabilities=dict(zip(intents, row.tolist(), strict=True)))
            for row in chances
        ]

    @app.post("/each")
    def each(message: Message) -> Answer:
        return classify([message.state])[0]

    @app.post("/batched")
    async def batched(message: Message) -> Answer:
        own = asyncio.get_running_loop().create_future()
        waiting.append((message.state, own))
        async with one_batch_at_a_time:
            if not own.done():
                batch = waiting.copy()
                waiting.clear()
                answers = await asyncio.to_thread(classify, [state for state, _ in batch])
                for (_, future), answer in zip(batch, answers, strict=True):
                    future.set_result(answer)
        return own.result()

    return app


if __name__ == "__main__":
    port, backbone, rows = sys.argv[1:]
    uvicorn.run(server(backbone, Path(rows)), host="127.0.0.1", port=int(port), log_level="error")
