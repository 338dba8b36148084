"""Models with random weights and a tokenizer of one token a byte, and data for them."""

import json
import random
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_SHAPES = {"gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}, "gpt_neox": _SHAPE}


def byte_tokenizer(chat_template: str | None = CHAT_TEMPLATE) -> Any:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = chat_template
    return tokenizer


def random_model(tokenizer: Any, architecture: str = "llama", **config: Any) -> Any:
    """Build a model that is tiny unless `config` says otherwise, with the same weights every time."""
    shape = _SHAPES.get(architecture, {**_SHAPE, "num_key_value_heads": 2, "head_dim": 8})
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    settings = {"vocab_size": len(tokenizer), "pad_token_id": None, **ends, **shape, **config}
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(architecture, **settings)
    )


def save_model(
    folder: Path, architecture: str = "llama", chat_template: str | None = CHAT_TEMPLATE, **config: Any
) -> Path:
    tokenizer = byte_tokenizer(chat_template)
    tokenizer.save_pretrained(folder)
    random_model(tokenizer, architecture, **config).save_pretrained(folder)
    return folder


def write_sums(path: Path, count: int = 60) -> Path:
    """Write questions and answers of many lengths."""
    chance = random.Random(0)
    terms = [[chance.randrange(100) for _ in range(chance.randrange(2, 9))] for _ in range(count)]
    rows = [
        {"question": " + ".join(map(str, row)), "answer": f"It is {sum(row)}{'!' * row[0]}"} for row in terms
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_texts(path: Path, count: int, shortest: int, longest: int) -> Path:
    """Write lines of random letters, each of a length between these two."""
    chance = random.Random(0)
    lines = ("".join(chance.choices("abcdefgh", k=chance.randint(shortest, longest))) for _ in range(count))
    path.write_text("".join(f"{line}\n" for line in lines))
    return path
