"""Trains a small transformer on segalloc, with a new sequence length each step, and writes a snapshot."""

import random
import sys

import torch
from torch import nn

import segalloc_torch

WORDS, WIDTH = 1000, 512


def main(snapshot: str) -> None:
    segalloc_torch.install()
    torch.cuda.memory._record_memory_history(stacks="python")

    layer = nn.TransformerEncoderLayer(WIDTH, nhead=8, batch_first=True)
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.TransformerEncoder(layer, 4), nn.Linear(WIDTH, WORDS)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for step in range(40):
        words = torch.randint(WORDS, (32, random.randint(64, 512)), device="cuda")
        loss = nn.functional.cross_entropy(model(words).flatten(0, 1), (words.flatten() + 1) % WORDS)
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 9:
            print(f"step {step + 1}: loss {loss.item():.3f}")

    allocated, reserved = torch.cuda.max_memory_allocated() >> 20, torch.cuda.max_memory_reserved() >> 20
    print(f"peak: {allocated} MiB allocated, {reserved} MiB reserved")
    segalloc_torch.dump(snapshot)
    print(f"now try: segalloc view {snapshot}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "snapshot.pickle")
