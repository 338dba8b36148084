"""The digits classifier, with a training loop of its own. Run it with python, or as a command job."""

import os
from pathlib import Path

import digits
import torch

from gpufleet.train import Run

training, validation = digits.load()
model = digits.make_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

run = Run(model, training, optimizer, eval_dataset=validation, evaluate=digits.evaluate, policy="cadence")
for images, labels in run:
    run.step(torch.nn.functional.cross_entropy(model(images), labels))

if run.is_lead:
    torch.save(model.state_dict(), Path(os.environ.get("GPUFLEET_OUTPUT_DIR", ".")) / "digits.pt")
