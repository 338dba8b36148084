"""Reading a chat's turns and tools, from each of the ways in which people write them into one form.

That form is the one that chat templates take. A turn has `role` and `content`, and may have
`reasoning_content`, `tool_calls`, `tool_call_id` and `name`. An answer that is only read has `weight: 0`.
"""

import json
import re
from typing import Any

from gpufleet.datasets.fields import Fields, as_number, as_text, decoded, whole_characters

Turn = dict[str, Any]
Tool = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
NO_MEDIA = "images, audio and video aren't supported, so keep only the rows that are all text"
_CALLERS = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
}
# Each trainer has its own name for whether a turn is learned. The number is the value that says yes.
_SWITCHES = {"weight": 1, "loss_weight": 1, "loss": 1, "train": 1, "training": 1, "masked": 0}


def is_chat(value: Any) -> bool:
    """Tell a turn or a list of turns, perhaps written as JSON in a cell, from plain text."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    found = decoded(value) if re.match(r'\s*\[?\s*\{\s*"', value) else None
    first = found[0] if isinstance(found, list) else found
    keys = {str(key).lower() for key in first} if isinstance(first, dict) else set()
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def read_turns(value: Any, key: str, unused: set[str]) -> list[Turn]:
    """Read the turns under a row's `key`, and add the keys of theirs that have no effect to `unused`."""
    listed = decoded(value)
    listed = [listed] if isinstance(listed, dict) else listed
    if not (isinstance(listed, list) and listed and all(isinstance(turn, dict) for turn in listed)):
        raise ValueError(f'{key} must be a list of turns, such as [{{"role": "user", "content": "..."}}]')
    turns: list[Turn] = []
    for fields in map(Fields, listed):
        speaker = fields.take("role", "from")
        if (name := str(speaker).strip().lower()) not in _ROLES:
            raise ValueError(f"{key} has the role {speaker!r:.40}; use system, user, assistant or tool")
        turn = _answer(fields, name in _CALLERS) if _ROLES[name] == "assistant" else _other(fields, name)
        unused.update(f"{key}.{unread}" for unread in fields.unread())
        if name in _CALLERS and turns and _is_continued_by(turns[-1], turn):
            turns[-1]["tool_calls"] = [*turns[-1].get("tool_calls", ()), *turn["tool_calls"]]
        else:
            turns.append(turn)
    return turns


def _is_continued_by(turn: Turn, calls: Turn) -> bool:
    """Tell whether tool calls with a role of their own belong to the answer just before them."""
    same_weight = turn.get("weight") == calls.get("weight")
    return turn["role"] == "assistant" and same_weight and "reasoning_content" not in calls


def _other(fields: Fields, speaker: str) -> Turn:
    """Read a turn that is not the assistant's. Such a turn is never learned, whatever its weight."""
    role, content = _ROLES[speaker], _content_of(fields)
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    text, reasoning, calls = _sorted_parts(content)
    if reasoning or calls:
        raise ValueError(f"a {role} turn has reasoning or a tool call; give those to an assistant turn")
    for switch, yes in _SWITCHES.items():
        if as_number(fields.peek(switch)) == 1 - yes:
            fields.take(switch)
    names = ("name", "tool_call_id") if role == "tool" else ("name",)
    return _filled({"role": role, "content": text}, {name: fields.optional_text(name) for name in names})


def _answer(fields: Fields, is_a_call: bool) -> Turn:
    content, reasoning = _content_of(fields), fields.optional_text(*REASONING_KEYS)
    calls = _calls(fields.take("tool_calls", "function_call"))
    if is_a_call:
        if isinstance(content, str):
            thought, content = split_reasoning(content)
            reasoning = reasoning or thought
        content, calls = "", calls + _calls(content or "nothing")
    text, thought, more_calls = _sorted_parts("" if content is None and (calls or reasoning) else content)
    if thought.strip() != reasoning.strip():
        reasoning = "\n\n".join(filter(None, [reasoning, thought]))
    extras = {
        "reasoning_content": reasoning if reasoning.strip() else "",
        "tool_calls": calls + more_calls,
        "name": fields.optional_text("name"),
    }
    turn = _filled({"role": "assistant", "content": text}, extras)
    return turn if _is_learned(fields) else turn | {"weight": 0}


def _content_of(fields: Fields) -> Any:
    found = fields.take("content", "value")
    return fields.peek("content" if fields.peek("value") is None else "value") if found is None else found


def _filled(turn: Turn, extras: dict[str, Any]) -> Turn:
    return turn | {name: value for name, value in extras.items() if value}


def _is_learned(fields: Fields) -> bool:
    learned = True
    for switch, yes in _SWITCHES.items():
        if (value := fields.take(switch)) is not None:
            if (number := as_number(value)) not in (0, 1):
                raise ValueError(f"a turn has {switch} {value!r:.20}; it is learned or not, so give 0 or 1")
            learned &= number == yes
    return learned


def split_reasoning(content: str) -> tuple[str, str]:
    """Return the reasoning in a leading <think> block, and the rest."""
    reasoning, closed, rest = content.lstrip().removeprefix("<think>").partition("</think>")
    is_block = closed and content.lstrip().startswith("<think>")
    return (reasoning.strip(), rest.lstrip()) if is_block else ("", content)


def _are_parts(content: Any) -> bool:
    """Tell typed parts from a tool's result that happens to be a list of objects."""
    kinds = ("text", "image", "image_url", "input_text", "output_text")
    is_part = (isinstance(part, dict) and str(part.get("type")).lower() in kinds for part in content)
    return isinstance(content, list) and bool(content) and all(is_part)


def _sorted_parts(content: Any) -> tuple[str, str, list[dict[str, Any]]]:
    """Return the text, the reasoning and the calls of a content that may be a list of typed parts."""
    if not isinstance(content, list):
        return as_text(content, "content"), "", []
    text, reasoning, calls = "", "", []
    for given in content:
        part = Fields(given if isinstance(given, dict) else {"text": given})
        kind = str(part.peek("type") or "text").strip().lower()
        if kind in ("text", "input_text", "output_text") and not part.has("image"):
            text += part.optional_text("text", "value", "content")
        elif kind in REASONING_KEYS:
            reasoning += part.optional_text("text", "value", "content", kind)
        elif kind in (*_CALLERS, "tool_use"):
            calls += _calls(part.take("value", kind) or given)
            continue
        elif re.search("image|audio|video", kind) or part.has("image"):
            raise ValueError(f"has a part that is not text; {NO_MEDIA}")
        else:
            raise ValueError(f"has a part of type {kind!r:.40}; use text, reasoning or tool_call")
        if not (text or reasoning) and (other := [key for key in part.unread() if key != "type"]):
            raise ValueError(f"has a part with {other[0]!r:.40} and no text; put its words under text")
    return text, reasoning, calls


def _calls(value: Any) -> list[dict[str, Any]]:
    found = decoded(value)
    return [] if found is None else [_call(one) for one in (found if isinstance(found, list) else [found])]


def _call(given: Any) -> dict[str, Any]:
    outer = Fields(given if isinstance(given := decoded(given), dict) else {})
    call = Fields(inner) if isinstance(inner := decoded(outer.peek("function")), dict) else outer
    if not call.has("name"):
        raise ValueError('has a tool call with no name; write it as {"name": "...", "arguments": {...}}')
    name = call.text("name")
    arguments = decoded(call.take("arguments", "parameters", "args", "input") or {})
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of {name!r:.40} are not a JSON object; check their quotes")
    function = {"name": name, "arguments": plain_json(arguments)}
    return _filled({"type": "function", "function": function}, {"id": outer.optional_text("id")})


def read_tools(value: Any) -> tuple[Tool, ...]:
    """Read a row's tool definitions. Each is wrapped as {"type": "function", "function": ...}."""
    listed = decoded(value) or []
    tools = []
    for tool in map(decoded, listed if isinstance(listed, list) else [listed]):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise ValueError('tools must be a list such as [{"name": "...", "parameters": {...}}]; mend it')
        own = {key: decoded(one) if key == "parameters" else one for key, one in function.items()}
        own.pop("type", None)
        tools.append({"type": "function", "function": plain_json(own)})
    return tuple(tools)


def plain_json(value: Any) -> Any:
    """Return a copy that has only JSON's types, and no broken characters."""
    try:
        return json.loads(whole_characters(json.dumps(value, ensure_ascii=False, default=str)))
    except RecursionError:
        raise ValueError("is nested too deeply; check that it is the right file") from None
