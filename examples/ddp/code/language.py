"""A small transformer that predicts the next byte of the Python language reference, which Python ships."""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

WARM_UP_STEPS = 20


def load(context):
    """The training and validation sets. Every tenth paragraph is held out."""
    # Topics repeat each other's paragraphs, and a repeat must not end up on both sides.
    paragraphs = list(dict.fromkeys(part for text in topics.values() for part in text.split("\n\n")))
    sets = []
    for held_out in (False, True):
        text = "\n\n".join(part for number, part in enumerate(paragraphs) if (number % 10 == 0) == held_out)
        sets.append(TensorDataset(torch.tensor(list(text.encode())).unfold(0, context + 1, context)))
    return sets


class ByteModel(nn.Module):
    def __init__(self, context, width, depth):
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.places = nn.Parameter(torch.randn(context, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        self.register_buffer(
            "mask", nn.Transformer.generate_square_subsequent_mask(context), persistent=False
        )

    def forward(self, text):
        hidden = self.bytes(text) + self.places
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return self.head(hidden)


def loss(model, batch):
    """The mean loss, and the number of tokens that it is the mean over."""
    (text,) = batch
    targets = text[:, 1:].flatten()
    return cross_entropy(model(text[:, :-1]).flatten(0, 1), targets), len(targets)


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / WARM_UP_STEPS))


def build(params):
    context = params.get("context", 32)
    training, validation = load(context)
    return {
        "model": ByteModel(context, params.get("width", 128), params.get("depth", 4)),
        "dataset": training,
        "loss": loss,
        "optimizer": lambda parameters: torch.optim.AdamW(parameters, lr=params.get("lr", 2e-3)),
        "lr_scheduler": warm_up,
        "eval_dataset": validation,
    }
