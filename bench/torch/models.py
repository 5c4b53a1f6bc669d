"""The models that categories.py runs. Their weights and data are random."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

DEVICE = "cuda"
BATCH = 8
LENGTH = 256
VOCABULARY = 8000
CLASSES = 1000


class Model(nn.Module):
    """A network that maps a batch to logits."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net: Any = net

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.net(batch)
        return logits

    def batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return inputs and targets, on the CPU."""
        return torch.randint(VOCABULARY, (BATCH, LENGTH)), torch.randint(VOCABULARY, (BATCH, LENGTH))

    def layers(self) -> list[nn.Module]:
        """Return the repeated blocks, which are the units of sharding."""
        return list(next(module for module in self.modules() if isinstance(module, nn.ModuleList)))

    def checkpoint(self, *, reentrant: bool) -> None:
        self.net.gradient_checkpointing_enable({"use_reentrant": reentrant})


class Language(Model):
    """A model of the transformers library."""

    def __init__(self, head: str, kind: str, **config: int) -> None:
        import transformers

        settings = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, use_cache=False, **config)
        super().__init__(getattr(transformers, head).from_config(settings))

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        decoder = {"decoder_input_ids": batch} if self.net.config.is_encoder_decoder else {}
        logits: torch.Tensor = self.net(input_ids=batch, **decoder).logits
        return logits


class Vision(Model):
    """A model of torchvision."""

    def __init__(self, name: str) -> None:
        import torchvision

        super().__init__(torchvision.models.get_model(name))

    def batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.randn(BATCH, 3, 224, 224), torch.randint(CLASSES, (BATCH,))


class Recurrent(nn.LSTM):
    def forward(self, batch: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return super().forward(batch)[0]


def between_tokens(*layers: nn.Module) -> Model:
    return Model(nn.Sequential(nn.Embedding(VOCABULARY, 512), *layers, nn.Linear(512, VOCABULARY)))


def encoder() -> Model:
    return between_tokens(*(nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(2)))


def mlp() -> Model:
    return between_tokens(*(nn.Sequential(nn.Linear(512, 3072), nn.GELU(), nn.Linear(3072, 512)) for _ in range(3)))


DECODER = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 12}

MODELS: dict[str, Callable[[], Model]] = {
    "gpt2": lambda: Language("AutoModelForCausalLM", "gpt2", n_layer=6),
    "llama": lambda: Language("AutoModelForCausalLM", "llama", **DECODER),
    "qwen": lambda: Language("AutoModelForCausalLM", "qwen2", num_key_value_heads=4, **DECODER),
    "bert": lambda: Language("AutoModelForMaskedLM", "bert", num_hidden_layers=6),
    "t5": lambda: Language("AutoModelForSeq2SeqLM", "t5", num_layers=3),
    "resnet": lambda: Vision("resnet50"),
    "vit": lambda: Vision("vit_b_32"),
    "mobilenet": lambda: Vision("mobilenet_v3_large"),
    "opt": lambda: Language("AutoModelForCausalLM", "opt", num_hidden_layers=5),
    "neox": lambda: Language("AutoModelForCausalLM", "gpt_neox", **DECODER),
    "mixtral": lambda: Language("AutoModelForCausalLM", "mixtral", num_key_value_heads=4, **DECODER),
    "convnext": lambda: Vision("convnext_tiny"),
    "densenet": lambda: Vision("densenet121"),
    "swin": lambda: Vision("swin_t"),
    "lstm": lambda: between_tokens(Recurrent(512, 512, 2, batch_first=True)),
    "encoder": encoder,
    "mlp": mlp,
}


def make(name: str) -> Model:
    torch.manual_seed(1)
    return MODELS[name]()
