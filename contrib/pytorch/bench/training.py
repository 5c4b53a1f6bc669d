"""The workloads: real models with random weights, whose shapes change from step to step.

Every process that makes a workload gets the same weights, batches and kernels, so the losses must be equal to the bit.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import transformers
from torch.nn import functional

DEVICE = "cuda"


class Workload(Protocol):
    """A program that runs a step at a time."""

    def step(self) -> torch.Tensor:
        """Queue one step's work, and return its loss."""


def make(name: str) -> Workload:
    """Return the named workload, with everything that is random or left to the libraries fixed."""
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    # cuDNN's attention builds a plan for each new length, which would take longer than the steps.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(1)
    transformers.logging.set_verbosity_error()
    with torch.device(DEVICE):
        return WORKLOADS[name](random.Random(1))


def language_model(kind: str, config: dict[str, int]) -> torch.nn.Module:
    model: torch.nn.Module = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **config)
    )
    return model


def counting(batch: int, length: int) -> torch.Tensor:
    """Return tokens that count up from a random start, which is something that a model can learn."""
    return (torch.randint(1000, (batch, 1), device=DEVICE) + torch.arange(length, device=DEVICE)) % 1000


class Learner:
    """AdamW with clipped gradients."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.parameters = list(model.train().parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, lr=2e-4)

    def learn(self, loss: torch.Tensor) -> torch.Tensor:
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


class LanguageTraining:
    """A transformer in training, with a new sequence length each step."""

    def __init__(
        self, shapes: random.Random, kind: str, config: dict[str, int], batch: int, lengths: tuple[int, int]
    ) -> None:
        self.shapes, self.batch, self.lengths = shapes, batch, lengths
        self.model = language_model(kind, config)
        self.learner = Learner(self.model)

    def step(self) -> torch.Tensor:
        tokens = counting(self.batch, self.shapes.randint(*self.lengths))
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = self.model(input_ids=tokens, labels=tokens, use_cache=False).loss
        return self.learner.learn(loss)


class ImageTraining:
    """ResNet-50 in training, with a new resolution each step."""

    batch = 96
    sides = (160, 192, 224, 256, 288)

    def __init__(self, shapes: random.Random) -> None:
        self.shapes = shapes
        config = transformers.AutoConfig.for_model("resnet", num_labels=1000)
        self.model = transformers.AutoModelForImageClassification.from_config(config)
        self.model.to(memory_format=torch.channels_last)
        self.learner = Learner(self.model)

    def step(self) -> torch.Tensor:
        side = self.shapes.choice(self.sides)
        images = torch.randn(self.batch, side, side, 3, device=DEVICE).permute(0, 3, 1, 2)
        labels = torch.randint(10, (self.batch,), device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = functional.cross_entropy(self.model(pixel_values=images).logits, labels)
        return self.learner.learn(loss)


class ShardedTraining:
    """Fine-tuning over frozen layers that are kept in shards.

    One side stream gathers each layer's weights while the layer before it runs, and another makes the batches.
    The main stream uses both through record_stream.
    """

    layers, shards, width, hidden = 16, 8, 2048, 8192
    tokens = (2048, 16384)

    def __init__(self, shapes: random.Random) -> None:
        self.shapes = shapes
        self.weights = [[self._shard() for _ in range(self.shards)] for _ in range(self.layers)]
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(self.width) for _ in range(self.layers))
        self.learner = Learner(self.norms)
        self.gatherer, self.loader = torch.cuda.Stream(), torch.cuda.Stream()
        torch.cuda.synchronize()  # The side streams may now read the shards.

    def step(self) -> torch.Tensor:
        with torch.cuda.stream(self.loader):
            x = torch.randn(self.shapes.randint(*self.tokens), self.width, device=DEVICE)
        self._receive(x, self.loader)
        upcoming = self._gather(0)
        with torch.autocast(DEVICE, torch.bfloat16):
            for layer, norm in enumerate(self.norms):
                self._receive(upcoming, self.gatherer)
                up, down = upcoming.chunk(2)
                if layer + 1 < self.layers:
                    upcoming = self._gather(layer + 1)
                x = x + functional.gelu(norm(x) @ up.T) @ down
        loss = self.learner.learn(x.square().mean())
        # Frees stay pending for as long as the host runs ahead, so sharded training limits how far it may.
        torch.cuda.current_stream().synchronize()
        return loss

    def _shard(self) -> torch.Tensor:
        return torch.randn(2 * self.hidden // self.shards, self.width, dtype=torch.bfloat16) / 100

    def _gather(self, layer: int) -> torch.Tensor:
        with torch.cuda.stream(self.gatherer):
            return torch.cat(self.weights[layer])

    def _receive(self, tensor: torch.Tensor, maker: torch.cuda.Stream) -> None:
        torch.cuda.current_stream().wait_stream(maker)
        tensor.record_stream(torch.cuda.current_stream())


@dataclass
class Request:
    """A batch of sequences that is being generated."""

    tokens: torch.Tensor  # These are the ones that the cache has not seen.
    steps_left: int
    cache: Any = None


class Serving:
    """Generation for requests that come and go, each with a KV cache that grows."""

    concurrent = 6
    batches, prompts, answers = (1, 16), (64, 1536), (4, 32)

    def __init__(self, shapes: random.Random, kind: str, config: dict[str, int]) -> None:
        self.shapes = shapes
        self.model = language_model(kind, config).to(torch.bfloat16).eval()
        self.requests: list[Request] = []

    def step(self) -> torch.Tensor:
        """Make one token for each request. The loss is the sum of their negative log probabilities."""
        self.requests = [r for r in self.requests if r.steps_left > 0]
        if len(self.requests) < self.concurrent:
            prompt = counting(self.shapes.randint(*self.batches), self.shapes.randint(*self.prompts))
            self.requests.append(Request(prompt, self.shapes.randint(*self.answers)))
        with torch.no_grad():
            return torch.stack([self._advance(r) for r in self.requests]).sum()

    def _advance(self, request: Request) -> torch.Tensor:
        out = self.model(input_ids=request.tokens, past_key_values=request.cache, use_cache=True, logits_to_keep=1)
        best = torch.log_softmax(out.logits.float(), -1).max(-1)
        request.tokens, request.cache = best.indices, out.past_key_values
        request.steps_left -= 1
        return -best.values.sum()


_DECODER = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16}

# Four processes of any one of them fit on a GPU of 80 GB.
WORKLOADS: dict[str, Callable[[random.Random], Workload]] = {
    "gpt2": functools.partial(LanguageTraining, kind="gpt2", config={}, batch=8, lengths=(128, 896)),
    "llama": functools.partial(
        LanguageTraining, kind="llama", config={**_DECODER, "num_hidden_layers": 4}, batch=4, lengths=(256, 2048)
    ),
    # Its steps are so short that the host sets the pace, and every driver call shows.
    "gpt2-small-batch": functools.partial(LanguageTraining, kind="gpt2", config={}, batch=4, lengths=(32, 512)),
    "resnet50": ImageTraining,
    "sharded": ShardedTraining,
    "serving": functools.partial(
        Serving, kind="qwen2", config={**_DECODER, "num_hidden_layers": 6, "vocab_size": 32000}
    ),
}
