"""Small chats under every vendor's template: each is learned exactly, or its problem is named."""

import functools
import json

import pytest

from tests.trainer.adapters.vendors import (
    BOS,
    EVERYDAY,
    FOLDER,
    NAMES,
    TOOLS,
    WITH_TOOLS,
    encoded,
    encoder_for,
    source_of,
    spans,
)
from trainer.adapters.template import THINKING, Unfit

encoder_for = functools.cache(encoder_for)
TAKE_TOOLS = (
    "qwen3",
    "qwen2_5",
    "llama3_1",
    "glm4moe",
    "gptoss",
    "gemma4",
    "mistral_large_4",
    "deepseekv4_1_flash",
)


def texts_of(turn):
    cities = [call["function"]["arguments"]["city"] for call in turn.get("tool_calls", ())]
    return [text for text in (turn["content"], *cities) if text]


def check(name, row):
    """Each answer is one learned span, which holds it and nothing else, after all that came before."""
    (encoder, stops), turns = encoder_for(name), row["messages"]
    learned = spans(encoder, row)
    answers = [at for at, turn in enumerate(turns) if turn["role"] == "assistant" and turn.get("weight") != 0]
    assert len(learned) == len(answers)
    for at, (read, written) in zip(answers, learned, strict=True):
        for text in [*texts_of(turns[at]), turns[at].get("reasoning_content")]:
            assert not text or (written.count(text), read.count(text)) == (1, 0)
        for text in [text for turn in turns[:at] for text in texts_of(turn)]:
            assert (read.count(text), written.count(text)) == (1, 0)
        assert not any(text in read + written for turn in turns[at + 1 :] for text in texts_of(turn))
        assert ("Looks at the sky" in read) == ("tools" in row)
        assert written.endswith(tuple(stops)) and "zq" not in read + written
        assert not any(2 * token in read + written for token in (BOS, *stops))
        assert '\\"city' not in read + written and "{'city': 'O" not in read + written
        if (expected := prompt_at_inference(encoder.tokenizer, row, at)) is not None:
            assert read == expected


def prompt_at_inference(tokenizer, row, at):
    """None where the template, given the row as it stands, refuses it or drops some of it."""
    earlier = row["messages"][:at]
    if not earlier or any("tool_calls" in turn for turn in earlier):
        return None
    options = THINKING if any("reasoning_content" in turn for turn in row["messages"]) else {}
    try:
        text = tokenizer.apply_chat_template(
            earlier, tools=row.get("tools"), add_generation_prompt=True, tokenize=False, **options
        )
    except Exception:
        return None
    return (
        text if earlier[0]["role"] != "assistant" and all(one["content"] in text for one in earlier) else None
    )


def check_with_tools(name):
    """Return the chats with tools that the template takes. Each other one must name its problem."""
    taken = set()
    for chat, row in WITH_TOOLS.items():
        print(name, chat)
        try:
            check(name, row)
            taken.add(chat)
        except Unfit as problem:
            assert "adapter.chat_template" in str(problem)
    return taken


@pytest.mark.slow
def test_everyday_chats_are_learned_exactly_under_every_template():
    assert len(NAMES) > 100
    # Templates are the outer loop, as transformers keeps only 128 of them compiled.
    for name in NAMES:
        for chat, row in EVERYDAY.items():
            print(name, chat)
            check(name, row)


@pytest.mark.slow
def test_chats_with_tools_are_learned_exactly_or_name_their_problem():
    taken = {name: check_with_tools(name) for name in NAMES}
    for chat in WITH_TOOLS:
        assert sum(chat in chats for chats in taken.values()) > 60, chat
    for name in TAKE_TOOLS:
        assert {"call", "call and answer", "two rounds"} <= taken[name], name


def test_arguments_and_tools_given_as_json_text_train_alike():
    row = WITH_TOOLS["call and answer"]
    as_text = json.loads(json.dumps(row)) | {"tools": json.dumps([tool["function"] for tool in TOOLS])}
    as_text["messages"][1]["tool_calls"][0]["function"]["arguments"] = '{"city": "Oslo"}'
    for name in TAKE_TOOLS:
        assert encoded(encoder_for(name)[0], as_text) == encoded(encoder_for(name)[0], row)


def test_a_template_that_wants_arguments_as_text_gets_them_encoded_once():
    (sample,) = encoded(encoder_for("deepseekv3_v2")[0], {"messages": WITH_TOOLS["call"]["messages"]})
    assert '{"city": "Oslo"}' in sample[-1][0]


@pytest.mark.slow
def test_spans_agree_with_the_training_twins_wherever_both_render_the_same_text():
    """White space aside: the twins also score that after a stop token, which a model never writes."""
    compared = set()
    for name in (name for name in NAMES if (FOLDER / f"{name}_training.jinja").exists()):
        encoder, _ = encoder_for(name)
        # After a tool's result, this one's generation prompt lacks the header that its twin leaves unscored.
        for chat, row in (EVERYDAY | ({} if name == "diffusion_gemma" else WITH_TOOLS)).items():
            options = THINKING if "reason" in chat else {}
            try:
                (parts,) = encoded(encoder, row)
                twin = encoder.tokenizer.apply_chat_template(
                    row["messages"],
                    tools=row.get("tools"),
                    chat_template=source_of(f"{name}_training"),
                    return_assistant_tokens_mask=True,
                    **options,
                )
            except Exception:
                continue
            ours = [is_learned for text, is_learned in parts for _ in ids_of(encoder, text)]
            whole = "".join(text for text, _ in parts)
            if chat == "weighted" or encoder.text_of(twin.input_ids).rstrip() != whole:
                continue
            compared.add((name, chat))
            pairs = list(zip(twin.input_ids, ours, twin.assistant_masks, strict=False))
            only_ours = encoder.text_of([token for token, our, their in pairs if our and not their])
            only_theirs = encoder.text_of([token for token, our, their in pairs if their and not our])
            assert (only_ours.strip(), only_theirs.strip()) == ("", ""), (name, chat)
    assert len(compared) > 400


def ids_of(encoder, text):
    return encoder.tokenizer.encode(text, add_special_tokens=False)
