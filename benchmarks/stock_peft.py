"""The baseline: one adapter in a plain PEFT loop, as a researcher would write it.

python -m benchmarks.stock_peft SETTINGS_AS_JSON OUT

It uses the trainer's chat format, loss on answers, split and order, so both do the same work.
"""

import json
import math
import sys

import numpy as np
import peft
import torch
import transformers


def encode(row, tokenizer, max_length):
    chat = [{"role": "user", "content": row["question"]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    answer = tokenizer(row["answer"] + tokenizer.eos_token, add_special_tokens=False).input_ids
    return (prompt + answer)[:max_length], ([-100] * len(prompt) + answer)[:max_length]


def collate(rows, device):
    def pad(lists, value):
        tensors = [torch.tensor(one) for one in lists]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value).to(device)

    ids, labels = zip(*rows, strict=True)
    mask = pad([[1] * len(one) for one in ids], 0)
    return {"input_ids": pad(ids, 0), "attention_mask": mask, "labels": pad(labels, -100), "use_cache": False}


def mean_loss(model, rows, size, device):
    total = tokens = 0
    with torch.no_grad():
        for at in range(0, len(rows), size):
            batch = collate(rows[at : at + size], device)
            count = (batch["labels"] != -100).sum().item()
            total, tokens = total + model(**batch).loss.item() * count, tokens + count
    return total / tokens


def main(job, out):
    device, size = "cuda" if torch.cuda.is_available() else "cpu", job["batch_size"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["base_model"])
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained(job["base_model"], dtype=dtype)
    torch.manual_seed(0)
    targets = job.get("target_modules") or "all-linear"
    config = peft.LoraConfig(r=job["rank"], lora_alpha=2 * job["rank"], target_modules=targets)
    model = peft.get_peft_model(base, config).to(device)

    with open(job["dataset"]) as file:
        rows = [encode(json.loads(line), tokenizer, job["max_length"]) for line in file]
    rows = [row for row in rows if row[1][-1] != -100]
    count = job.get("validation") or math.ceil(0.02 * len(rows))
    held_out = set(np.random.RandomState(2**32 - 1).permutation(len(rows))[:count])
    training = [row for number, row in enumerate(rows) if number not in held_out]

    trained = [weights for weights in model.parameters() if weights.requires_grad]
    optimizer = torch.optim.AdamW(trained, job["lr"])
    for step in range(job["steps"]):
        epoch, at = divmod(step, math.ceil(len(training) / size))
        order = np.random.RandomState(epoch).permutation(len(training))[at * size : (at + 1) * size]
        loss = model(**collate([training[number] for number in order], device)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1} loss {loss.item():.4f}", flush=True)
    print(f"validation loss {mean_loss(model, [rows[n] for n in held_out], size, device):.4f}")
    model.save_pretrained(out)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
