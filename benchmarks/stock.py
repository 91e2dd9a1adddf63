"""Stock transformers with SDPA and no LM head, on padded batches: answering, and training with peft.

A causal model gets a row for each question, and is read at its last token. An encoder gets a row for each
state, and is read by its mean, as sentence-transformers reads it.
"""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from branchwise.contract.records import Record
from branchwise.contract.requests import Request
from branchwise.model.compute import Compute
from branchwise.model.encoder.architectures import ARCHITECTURES as ENCODERS

# The defaults of a recipe.
LORA_RANK = 16
LORA_ALPHA = 32
MAX_OUTCOMES = 4


class PaddedStock:
    """Rows are sorted by length, and a batch holds at most `batch_tokens`, its padding included."""

    def __init__(self, backbone: str, compute: Compute, batch_tokens: float = math.inf) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(backbone, padding_side="right")
        self.backbone = AutoModel.from_pretrained(backbone, dtype=compute.dtype, use_kernels=False)
        self.backbone.to(compute.device)
        self._is_encoder = self.backbone.config.model_type in ENCODERS
        self._batch_tokens = batch_tokens

    def _rows(self, request: Request | Record) -> list[str]:
        if self._is_encoder:
            return [str(request.state)]
        return [
            f"Text: {request.state}\nQuestion: {question.instructions}\n"
            + (f"Options: {', '.join(question.criteria).replace('_', ' ')}\n" if question.criteria else "")
            + "Answer:"
            for question in request.questions.values()
        ]

    def _batches(self, requests: Sequence[Request | Record]) -> Iterator[tuple[list[int], Tensor]]:
        """Yields the numbers of each batch's rows, and a vector for each."""
        tokens = self._tokenizer([row for request in requests for row in self._rows(request)]).input_ids
        waiting = sorted(range(len(tokens)), key=lambda row: -len(tokens[row]))
        while waiting:
            count = int(max(1, min(len(waiting), self._batch_tokens / len(tokens[waiting[0]]))))
            rows, waiting = waiting[:count], waiting[count:]
            batch = self._tokenizer.pad({"input_ids": [tokens[row] for row in rows]}, return_tensors="pt")
            batch = batch.to(self.backbone.device)
            is_real = batch["attention_mask"]
            if self._is_encoder:
                states = self.backbone(**batch).last_hidden_state
                yield rows, (states * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True)
            else:
                states = self.backbone(**batch, use_cache=False).last_hidden_state
                yield rows, states[range(len(rows)), is_real.sum(1) - 1]

    @torch.inference_mode()
    def vectors(self, requests: Sequence[Request]) -> Tensor:
        rows, vectors = zip(*self._batches(requests), strict=True)
        return torch.cat(vectors).cpu()[torch.tensor([row for batch in rows for row in batch]).argsort()]


class StockTrainer(PaddedStock):
    """A LoRA on every projection, and a linear head. An encoder's records must have one question each."""

    def __init__(self, backbone: str, compute: Compute, batch_tokens: float = math.inf) -> None:
        super().__init__(backbone, compute, batch_tokens)
        lora = LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear")
        self.backbone = get_peft_model(self.backbone, lora).train()
        self._head = nn.Linear(self.backbone.config.hidden_size, MAX_OUTCOMES, device=compute.device)
        self.optimizer = ClippedAdamW(nn.ModuleList([self.backbone, self._head]), compute)

    def take(self, records: Sequence[Record]) -> None:
        golds = list_golds(records)
        for rows, vectors in self._batches(records):
            add_gradient(self._head(vectors), [golds[row] for row in rows], len(golds))
        self.optimizer.step()


class ClippedAdamW:
    """A recipe's default update. It casts what it trains to the model's precision, as DeepSpeed does."""

    def __init__(self, model: nn.Module, compute: Compute) -> None:
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        for parameter in self.trained:
            parameter.data = parameter.data.to(compute.dtype)
        self._optimizer = torch.optim.AdamW(self.trained, lr=1e-4, fused=True)

    def step(self) -> None:
        nn.utils.clip_grad_norm_(self.trained, 1.0, error_if_nonfinite=True)
        self._optimizer.step()
        self._optimizer.zero_grad()


def list_golds(records: Sequence[Record]) -> list[int]:
    return [question.gold() for record in records for question in record.questions.values()]


def add_gradient(logits: Tensor, golds: Sequence[int], step_questions: int) -> None:
    loss = F.cross_entropy(logits.float(), torch.tensor(golds, device=logits.device), reduction="sum")
    (loss / step_questions).backward()
