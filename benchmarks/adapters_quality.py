"""Whether fine-tunes through a running fleet learn what real files teach, as stock PEFT finds afterwards.

python -m benchmarks.adapters_quality [--calls GLAIVE_JSON] [--pairs DPO_JSON]

The files are LLaMA-Factory's glaive_toolcall_en_demo.json and dpo_en_demo.json. The scoring here renders
and tokenises them with transformers alone.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import huggingface_hub
import peft
import torch
import transformers

from tests.support.lab import Lab
from tests.trainer.adapters.vendors import FOLDER

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "system": "system"}


def turn_of(given):
    if given["from"] != "function_call":
        return {"role": ROLES[given["from"]], "content": given["value"]}
    call = {"type": "function", "function": json.loads(given["value"])}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def trained(lab, name, rows, **settings):
    """Return the adapter as stock PEFT loads it."""
    (lab.folder / f"{name}.json").write_text(json.dumps(rows))
    adapter = {"base_model": MODEL, "dataset": f"{name}.json", "validation": 0, **settings}
    (lab.folder / "job.json").write_text(json.dumps({"kind": "adapter", "adapter": adapter}))
    began_s, job_id = time.monotonic(), lab.cli_json("submit", "job.json")["id"]
    assert lab.ended(job_id, timeout_s=3600)["state"] == "succeeded", lab.log(job_id).decode()
    print(f"{name}: trained on {len(rows)} rows in {time.monotonic() - began_s:.0f} s", flush=True)
    lab.cli("download", job_id, "--out", name)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    return peft.PeftModel.from_pretrained(base, lab.folder / name)


@torch.no_grad()
def answer_losses(model, tokenizer, turns, tools=None, max_length=None):
    """Return the loss of each token of the last turn, with the adapter off and on."""
    prompt = tokenizer.apply_chat_template(turns[:-1], tools=tools, add_generation_prompt=True).input_ids
    ids = torch.tensor(tokenizer.apply_chat_template(turns, tools=tools).input_ids[:max_length])

    def losses():
        logits = model(ids[None], logits_to_keep=max(1, len(ids) - len(prompt) + 1)).logits[0, :-1]
        return torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none")

    with model.disable_adapter():
        before = losses()
    return before, losses()


def calls(lab, file):
    """Train on three quarters of the chats, and score the calls in the rest."""
    rows = json.loads(file.read_bytes())
    seen, unseen = [row for n, row in enumerate(rows) if n % 4], rows[::4]
    template = str(FOLDER / "qwen2_5.jinja")
    model = trained(
        lab, "calls", seen, chat_template=template, epochs=1, batch_size=2, lr=1e-3, max_length=768
    )
    tokenizer, scored = transformers.AutoTokenizer.from_pretrained(lab.folder / "calls"), []
    for row in unseen:
        turns = [turn_of(turn) for turn in row["conversations"]]
        tools = [{"type": "function", "function": tool} for tool in json.loads(row["tools"] or "[]")]
        ends = [at + 1 for at, turn in enumerate(turns) if "tool_calls" in turn]
        scored += [answer_losses(model, tokenizer, turns[:end], tools) for end in ends]
    before, after = (torch.cat(losses).mean().item() for losses in zip(*scored, strict=True))
    print(
        f"Loss on {len(scored)} held-out calls: {before:.3f} to {after:.3f}, {1 - after / before:.0%} lower"
    )


def pairs(lab, file):
    """Train on every pair, and score every fourth."""
    rows, beta, max_length = json.loads(file.read_bytes()), 0.1, 192
    model = trained(lab, "pairs", rows, method="dpo", beta=beta, epochs=1, max_length=max_length)
    tokenizer, margins = transformers.AutoTokenizer.from_pretrained(MODEL), []
    for row in rows[::4]:
        prompt = [turn_of(turn) for turn in row["conversations"]]
        if len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True).input_ids) < max_length:
            chats = ([*prompt, turn_of(row[side])] for side in ("chosen", "rejected"))
            sides = (answer_losses(model, tokenizer, chat, max_length=max_length) for chat in chats)
            chosen, rejected = (beta * (before - after).sum().item() for before, after in sides)
            margins.append(chosen - rejected)
    rose = sum(margin > 0 for margin in margins)
    print(
        f"Reward margin on {len(margins)} training pairs: 0 to {statistics.mean(margins):.2f}; up on {rose}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=Path)
    parser.add_argument("--pairs", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"HF_HOME": huggingface_hub.constants.HF_HOME, "XDG_CACHE_HOME": folder}
        with Lab(Path(folder), worker=True) as lab:
            while not lab.get("/nodes")["items"][0]["cpus"]:
                time.sleep(0.1)
            for part, file in ((calls, given.calls), (pairs, given.pairs)):
                if file:
                    part(lab, file)


if __name__ == "__main__":
    main()
