"""The vendors' chat templates in trl, each with a tokenizer, and small chats to put through them."""

import importlib.util
from pathlib import Path
from types import SimpleNamespace

import tokenizers
import transformers

from gpufleet.datasets.examples import Shapes
from gpufleet.datasets.lines import Place
from trainer.adapters.preview import parts_of
from trainer.adapters.tokens import Encoder

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
BOS, EOS = "<s>", "</s>"
# A model stops at those of these that its template writes.
STOPS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|return|>", "<|call|>", "<end_of_turn>"),
    *("<turn|>", "<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "<end_of_utterance>", "</assistant>"),  # noqa: RUF001
    "<|content_model_end_sampling|>",
)
MORE_STOPS = {
    "phi": ("<|end|>",),
    "glm": ("<|user|>", "<|observation|>"),
    "gemma4": ("<|tool_response>",),
    "diffusion_gemma": ("<|tool_response>",),
}


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def encoder_for(name, max_length=8192):
    """Its tokenizer has one token a byte, and puts BOS before plain text."""
    source = source_of(name)
    more = [stop for family, stops in MORE_STOPS.items() if name.startswith(family) for stop in stops]
    stops = [*(stop for stop in STOPS if stop in source), *more, EOS]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([BOS, *stops])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        f"{BOS} $A", special_tokens=[(BOS, backend.token_to_id(BOS))]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=BOS, eos_token=EOS)
    tokenizer.chat_template = source
    generating = SimpleNamespace(eos_token_id=tokenizer.convert_tokens_to_ids(stops))
    return Encoder(SimpleNamespace(config=None, generation_config=generating), tokenizer, max_length), stops


def encoded(encoder, row):
    """Each sample of a data row, as runs of text with whether each is learned."""
    samples = encoder.encode(Shapes({}).example(row, Place(1))).samples
    return [[(part.text, part.learned) for part in parts_of(sample, encoder)] for sample in samples]


def spans(encoder, row):
    """Each learned span of a data row, after the text that the model has read by then."""
    return [
        ("".join(text for text, _ in parts[:at]), text)
        for parts in encoded(encoder, row)
        for at, (text, is_learned) in enumerate(parts)
        if is_learned
    ]


def _turn(role, content, **more):
    return {"role": role, "content": content, **more}


def _calling(*cities, **more):
    calls = [
        {"type": "function", "function": {"name": "get_weather", "arguments": {"city": city}}}
        for city in cities
    ]
    return _turn("assistant", "", tool_calls=calls) | more


_CITY = {"city": {"type": "string", "description": "Its name"}}
_TOOL = {
    "name": "get_weather",
    "description": "Looks at the sky",
    "parameters": {"type": "object", "properties": _CITY, "required": ["city"]},
}
TOOLS = [{"type": "function", "function": _TOOL}]
_ONE = [_turn("user", "Question one?"), _turn("assistant", "Answer one.")]
_TWO = [_turn("user", "Question two?"), _turn("assistant", "Answer two.")]
_RESULT = _turn("tool", "Sleet all day")
EVERYDAY = {
    "plain": {"messages": _ONE},
    "system": {"messages": [_turn("system", "Be brief."), *_ONE]},
    "multi-turn": {"messages": [_turn("system", "Be brief."), *_ONE, *_TWO]},
    "weighted": {"messages": [_ONE[0], _ONE[1] | {"weight": 0}, *_TWO]},
    "greeting": {"messages": [_turn("assistant", "Good morning."), *_ONE]},
    "reasoning": {"messages": [_ONE[0], _ONE[1] | {"reasoning_content": "Thought one."}]},
    "reasoning twice": {
        "messages": [
            *(_ONE[0], _ONE[1] | {"reasoning_content": "Thought one."}),
            *(_TWO[0], _TWO[1] | {"reasoning_content": "Thought two."}),
        ]
    },
}
WITH_TOOLS = {
    "call": {"messages": [_ONE[0], _calling("Oslo")], "tools": TOOLS},
    "call and answer": {"messages": [_ONE[0], _calling("Oslo"), _RESULT, _ONE[1]], "tools": TOOLS},
    "two rounds": {"messages": [_ONE[0], _calling("Oslo"), _RESULT, _ONE[1], *_TWO], "tools": TOOLS},
    "two calls": {
        "messages": [_ONE[0], _calling("Oslo", "Lima"), _RESULT, _turn("tool", "Fog at noon"), _ONE[1]],
        "tools": TOOLS,
    },
    "text and call": {
        "messages": [_ONE[0], _calling("Oslo", content="Let me look."), _RESULT, _ONE[1]],
        "tools": TOOLS,
    },
    "reasoned call": {
        "messages": [_ONE[0], _calling("Oslo", reasoning_content="Thought one."), _RESULT, _ONE[1]],
        "tools": TOOLS,
    },
}
