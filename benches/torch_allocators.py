"""What the PyTorch benchmarks share: the allocators that they compare, and a model."""

import importlib
import importlib.util
import os
import sys
from typing import Any

MIB = 1 << 20
SKIPPED = 77
# PyTorch's settings for each.
ALLOCATORS = {
    "torch": "backend:native",
    "torch-expand": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
    "gpuarena": "backend:native",
}
WIDTH, HEADS, LAYERS, WORDS, LENGTH = 768, 12, 12, 50257, 256


def require(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        print("skipped: not installed:", *missing)
        sys.exit(SKIPPED)


def import_torch(allocator: str) -> Any:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ALLOCATORS[allocator]
    if allocator == "gpuarena":
        importlib.import_module("gpuarena").install()
    return importlib.import_module("torch")


class Gpt2:
    """Trains GPT-2 small on random tokens, with AdamW and mixed precision."""

    def __init__(self, torch: Any) -> None:
        self.torch, nn = torch, torch.nn
        with torch.device("cuda"):
            self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
            layer = nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, activation="gelu", batch_first=True, norm_first=True
            )
            self.layers = nn.TransformerEncoder(layer, LAYERS, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, device="cuda")
        self.optimizer = torch.optim.AdamW(nn.ModuleList([self.words, self.places, self.layers]).parameters())

    def loss(self, tokens: Any) -> Any:
        with self.torch.autocast("cuda", self.torch.bfloat16):
            hidden = self.layers(self.words(tokens) + self.places.weight, self.mask, is_causal=True)
            logits = hidden @ self.words.weight.T
            return self.torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())

    def train(self, batch: int, steps: int) -> None:
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.loss(self.torch.randint(WORDS, (batch, LENGTH), device="cuda")).backward()
            self.optimizer.step()
        self.torch.cuda.synchronize()
