"""Reads a request's body, and refuses each parameter that the server can't honour."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, ValidationError, field_validator

from gpufleet.datasets import Example
from gpufleet.datasets.examples import Shapes
from gpufleet.datasets.fields import whole_characters
from gpufleet.datasets.lines import Place
from gpufleet.datasets.turns import NO_MEDIA
from gpufleet.errors import InvalidInput
from gpufleet.fields import Strict

from .errors import RequestError

# These change nothing in an answer.
_HARMLESS = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
# Each has the values that ask for nothing, and the remedy for any other.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "n": ((1,), "Send one request for each answer."),
    "best_of": ((1,), "Send one request for each answer."),
    "logprobs": ((False,), "Leave it out."),
    "top_logprobs": ((0,), "Leave it out."),
    "logit_bias": (({},), "Leave it out."),
    "echo": ((False,), "Put the prompt before the answer yourself."),
    "suffix": (("",), "Write the model's own fill-in tokens into the prompt."),
    "response_format": (({"type": "text"},), "Ask for the format in the prompt."),
    "modalities": ((["text"],), "Ask for text only."),
    "audio": ((), "Ask for text only."),
    "functions": (([],), "Use tools."),
    "function_call": ((), "Use tools."),
    "reasoning_effort": ((), "If the chat template has such a switch, set it in chat_template_kwargs."),
}

Tokens = Annotated[int, Field(ge=1, strict=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Parameters(Strict):
    model: str = Field("", max_length=1000)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    max_tokens: Tokens | None = None
    max_completion_tokens: Tokens | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def token_limit(self) -> int | None:
        return min(filter(None, [self.max_tokens, self.max_completion_tokens]), default=None)


class TextParameters(Parameters):
    prompt: str

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_text(cls, prompt: Any) -> str:
        text = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
        if not isinstance(text, str):
            raise ValueError("must be one string; send a request for each prompt, as text")
        return whole_characters(text)


class ChatParameters(Parameters):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=2048)
    tools: list[dict[str, Any]] = Field([], max_length=128)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("tool_choice")
    @classmethod
    def _is_not_forced(cls, choice: Any) -> Any:
        if choice not in ("auto", "none"):
            raise ValueError("a call can't be forced; use auto or none, and ask for the tool in the prompt")
        return choice

    @field_validator("tools")
    @classmethod
    def _are_plain_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for tool in tools:
            if tool.get("type", "function") != "function" or not isinstance(tool.get("function"), dict):
                raise ValueError('write each as {"type": "function", "function": {"name": ...}}')
            if tool["function"].get("strict"):
                raise ValueError("strict can't be enforced; leave it out, and check the arguments yourself")
        return tools

    def example(self) -> Example:
        """Read the chat as training reads a row of a data set."""
        row = {
            # A client sends an answer back with every key that its library knows, most of them empty.
            "messages": [{k: v for k, v in turn.items() if v or k == "content"} for turn in self.messages],
            "tools": self.tools if self.tool_choice == "auto" else [],
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        try:
            example = Shapes({}).example(row, Place(0))
        except ValueError as error:
            said = str(error).replace(NO_MEDIA, "images, audio and video aren't supported, so send text")
            raise RequestError(f"The chat can't be read: {said}.", "messages") from None
        for key in example.unused_keys:
            raise RequestError(f"{key:.80} is not supported. Leave it out.", "messages")
        return example


Kind = TypeVar("Kind", bound=Parameters)


def read_parameters(body: bytes, kind: type[Kind]) -> Kind:
    try:
        given = json.loads(body)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise RequestError("The body is not a JSON object. Send the parameters as one.")
    given = {key: value for key, value in given.items() if value is not None and key not in _HARMLESS}
    for key, (neutral, remedy) in _UNSUPPORTED.items():
        # A text completion's `logprobs: 0` asks for something, though it equals False.
        if key in given and (type(value := given.pop(key)), value) not in [(type(v), v) for v in neutral]:
            raise RequestError(
                f"{key}: {value!r:.60} is not supported. {remedy}", key, "unsupported_parameter"
            )
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        where, what = InvalidInput.from_pydantic(error.errors()[:1]).problems[0]
        raise RequestError(f"{where}: {what}", where, "invalid_parameter") from None
