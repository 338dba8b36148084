"""Merges or tries a registered adapter, as a job whose parent trained it.

python -m trainer.adapters.use merge JOB
python -m trainer.adapters.use try JOB --prompt=TEXT --max-new-tokens N
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel

from gpufleet.adapter_spec import AdapterSpec

from ..errors import TrainingError
from . import files, tokens
from .base import choose_device, dtype_of, read_model, reading
from .data import TEMPLATE_FILE
from .template import Unfit, read_template


def _load(adapter: Path, dtype: torch.dtype | str, device: torch.device) -> tuple[Any, Any]:
    config = json.loads((adapter / files.CONFIG).read_bytes())
    name = config["base_model_name_or_path"]
    with reading(AdapterSpec(base_model=name, revision=config["revision"], dataset="none")) as options:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        base = read_model(name, options, dtype=dtype, device_map=device)
    if (adapter / TEMPLATE_FILE).is_file():
        tokenizer.chat_template = read_template(adapter / TEMPLATE_FILE, TEMPLATE_FILE)
    return PeftModel.from_pretrained(base, adapter), tokenizer


def merge(adapter: Path, out: Path) -> None:
    """Save the base with the adapter merged in, in the precision that the base was saved in."""
    model, tokenizer = _load(adapter, "auto", torch.device("cpu"))
    model.merge_and_unload(safe_merge=True).save_pretrained(out)
    tokenizer.save_pretrained(out)
    print("Merged. The job's files are a model that transformers loads without PEFT.")


def try_prompt(adapter: Path, out: Path, prompt: str, max_new_tokens: int) -> None:
    """Answer a prompt with the adapter off and on, greedily, so that only the adapter differs."""
    device = choose_device()
    model, tokenizer = _load(adapter, dtype_of("auto", device), device)
    summary = json.loads((adapter / files.SUMMARY).read_bytes())
    encoder = tokens.Encoder(model.get_base_model(), tokenizer, len(prompt) + 2**12)
    as_chat = summary.get("prompt_format") != tokens.PLAIN
    try:
        ids = torch.tensor(
            [encoder.prompt_ids(prompt, as_chat, summary.get("thinking", False))], device=device
        )
    except Unfit as unfit:
        raise TrainingError(f"The prompt {unfit}.") from None

    def answer() -> str:
        options = {
            "max_new_tokens": max_new_tokens,
            "do_sample": False,
            "eos_token_id": encoder.stop_ids,
            "pad_token_id": encoder.stop_ids[0],
        }
        made = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        return str(tokenizer.decode(made[0, ids.shape[1] :], skip_special_tokens=True))

    with model.disable_adapter():
        answers = {"prompt": prompt, "base": answer()}
    answers["adapter"] = answer()
    (out / "answers.json").write_text(json.dumps(answers, indent=2) + "\n")
    print("Base:\n{base}\n\nAdapter:\n{adapter}".format(**answers))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("action", choices=["merge", "try"])
    parser.add_argument("job")
    parser.add_argument("--prompt")
    parser.add_argument("--max-new-tokens", type=int)
    arguments = parser.parse_args()
    adapter, out = (
        Path(os.environ["GPUFLEET_INPUT_DIR"], arguments.job),
        Path(os.environ["GPUFLEET_OUTPUT_DIR"]),
    )
    if arguments.action == "merge":
        merge(adapter, out)
    else:
        try_prompt(adapter, out, arguments.prompt, arguments.max_new_tokens)


if __name__ == "__main__":
    try:
        main()
    except TrainingError as error:
        sys.exit(f"TrainingError: {error}")
