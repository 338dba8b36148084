"""The two routes, as the official client sees them."""

import http.client
import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.datasets.examples import Shapes
from gpufleet.datasets.lines import Place
from tests.trainer.serving.conftest import OWN_TEMPLATE
from tests.trainer.serving.harness import KEY
from trainer.adapters.base import load_outline
from trainer.adapters.tokens import Encoder
from trainer.errors import TrainingError
from trainer.serving import service, store
from trainer.serving.server import MAX_BODY_BYTES

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]
CALL = '{"name": "add", "arguments": {"a": "é"}}'


def refusal(call, *args, **more):
    with pytest.raises(openai.APIStatusError) as raised:
        call(*args, **more)
    return raised.value


def connect(served):
    return http.client.HTTPConnection(served.url.removeprefix("http://"))


def post(connection, body, path="/v1/completions", **headers):
    connection.request("POST", path, body, {"Authorization": f"Bearer {KEY}", **headers})


@pytest.mark.parametrize("number", [None, 1, 2])
def test_a_greedy_answer_is_stock_pefts(served, number):
    answer = served.chat(number, max_tokens=20, model="mine@2")
    assert answer.choices[0].message.content == served.stock(number, "<user>Hi</s><assistant>", 20)
    assert (answer.model, answer.choices[0].finish_reason) == ("mine@2", "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (20, 20)
    assert served.text(number) == served.stock(number, "Hi", 8) != served.stock(3, "Hi", 8)


def test_a_stream_joins_to_the_whole_answer_and_ends_with_its_usage(served):
    whole = served.chat(1, max_tokens=30)
    *chunks, last = served.chat(1, max_tokens=30, stream=True, stream_options={"include_usage": True})
    assert "".join(one.choices[0].delta.content or "" for one in chunks) == whole.choices[0].message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage) == ([], whole.usage)


@pytest.mark.parametrize(
    ("stop", "text"), [(None, "né 😀 END"), ("😀 E", "né "), (["D", "END"], "né 😀 "), ("END!", "né 😀 END")]
)
def test_pieces_hold_whole_characters_and_no_stop_string(served, tap, stop, text):
    tap.script = served.tokenizer.encode("né 😀 END</s>")
    pieces = [one.choices[0] for one in served.complete(max_tokens=50, stop=stop, stream=True)]
    assert "".join(piece.text for piece in pieces) == text == served.text(max_tokens=50, stop=stop)
    assert pieces[-1].finish_reason == "stop"


def test_a_chat_is_read_as_training_reads_it(served, tap):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "1 + "}, {"type": "text", "text": "1?"}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None, "annotations": []},
        {"role": "tool", "tool_call_id": "c1", "content": "2"},
    ]
    served.chat(3, messages, tools=TOOLS, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    base = load_outline(AdapterSpec(base_model=served.base, dataset="none"))
    row = {"messages": [*messages, {"role": "assistant", "content": "Two"}], "tools": TOOLS}
    encoded = Encoder(base.model, base.tokenizer, 600, OWN_TEMPLATE).encode(Shapes({}).example(row, Place(0)))
    prompt = tap.generations[0].prompt
    assert prompt + served.tokenizer.encode("Two</s>") == encoded.samples[-1].ids.tolist()
    assert '<tool_call>add{"a": 1}' in served.tokenizer.decode(prompt)


@pytest.mark.parametrize(("number", "prompt"), [(3, "[user]Hi</s>[assistant]<think>"), (4, "Hi")])
def test_an_adapters_summary_shapes_its_prompt(served, tap, number, prompt):
    served.chat(number, max_tokens=1)
    assert served.tokenizer.decode(tap.generations[0].prompt) == prompt


@pytest.mark.parametrize(
    ("written", "content", "count"),
    [
        (f"Well<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "Well", 2),
        (CALL.replace("arguments", "parameters"), None, 1),
        (f"[TOOL_CALLS] [{CALL}]", None, 1),
        ('<tool_call>{"name": </tool_call>', '<tool_call>{"name": </tool_call>', 0),
        ('{"name": "Ada"}', '{"name": "Ada"}', 0),
    ],
)
def test_tool_calls_are_returned_as_such(served, tap, written, content, count):
    tap.script = served.tokenizer.encode(f"{written}</s>")
    whole = served.chat(3, tools=TOOLS, max_tokens=200).choices[0]
    deltas = [one.choices[0].delta for one in served.chat(3, tools=TOOLS, max_tokens=200, stream=True)]
    assert whole.message.content == content == ("".join(one.content or "" for one in deltas) or None)
    assert whole.finish_reason == ("tool_calls" if count else "stop")
    for calls in (whole.message.tool_calls or [], [call for one in deltas for call in one.tool_calls or []]):
        assert [(c.function.name, c.function.arguments) for c in calls] == [("add", '{"a": "é"}')] * count


def test_a_tokenizers_own_parser_finds_its_tool_calls(served, tap, monkeypatch):
    field = {"open": "<go>", "close": "</go>", "content": "json", "repeats": True}
    template = {
        "start_anchor": "[assistant]",
        "fields": {"tool_calls": field, "content": {"content": "text"}},
    }
    tokenizer = served.service.tokenizer
    monkeypatch.setattr(tokenizer, "response_template", template, raising=False)
    tap.script = tokenizer.encode(f"<go>{CALL}</go></s>")
    (call,) = served.chat(3, tools=TOOLS, max_tokens=200).choices[0].message.tool_calls
    assert call.function.name == "add"


@pytest.mark.parametrize(
    "given",
    [
        {"n": 2},
        {"logprobs": True},
        {"response_format": {"type": "json_object"}},
        {"tool_choice": "required"},
        {"tools": [{"type": "function", "function": {"name": "add", "strict": True}}]},
        {"temprature": 1},
        {"temperature": 3},
        {"max_tokens": 0},
        {"messages": []},
        {"messages": [{"role": "king", "content": "Hi"}]},
        {"messages": [{"role": "user", "content": "Hi", "mood": "sad"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
    ],
)
def test_a_parameter_that_cannot_be_honoured_is_refused_by_name(served, given):
    error = refusal(served.chat, extra_body=given)
    assert (error.status_code, error.type, error.param) == (400, "invalid_request_error", *given)


def test_tools_that_the_prompt_has_no_place_for_are_refused(served):
    assert "no place for" in refusal(served.chat, tools=TOOLS).message
    assert "plain text" in refusal(served.chat, 4, tools=TOOLS).message


def test_defaults_nulls_and_harmless_parameters_pass(served):
    given = {"n": 1, "logprobs": False, "audio": None, "user": "ada", "response_format": {"type": "text"}}
    assert served.chat(extra_body=given).choices == served.chat().choices


@pytest.mark.parametrize(("size", "most", "said"), [(700, 1, "700"), (590, 11, "590"), (10**6, 1, "1000000")])
def test_a_long_prompt_is_refused_with_both_numbers(served, size, most, said):
    error = refusal(served.complete, prompt="x" * size, max_tokens=most)
    assert error.code == "context_length_exceeded"
    assert "600 tokens" in error.message and said in error.message


def test_an_answer_with_no_limit_fills_the_context(served):
    assert served.chat(messages="x" * 570, max_tokens=None).usage.total_tokens == 600


@pytest.mark.parametrize(
    ("body", "more", "status"),
    [
        ("{}", {"Authorization": "Bearer wrong"}, 401),
        ("{}", {"path": "/v1/embeddings"}, 404),
        ("[", {}, 400),
        ('{"prompt": ""}', {}, 400),
        ('{"prompt": "a"}', {"X-Gpufleet-Adapter": "../1"}, 400),
        pytest.param(" " * (MAX_BODY_BYTES + 1), {}, 413, id="huge"),
    ],
)
def test_a_bad_request_gets_an_error_in_openais_shape(served, body, more, status):
    post(connection := connect(served), body, **more)
    response = connection.getresponse()
    assert response.status == status
    assert json.load(response)["error"].keys() == {"message", "type", "param", "code"}
    connection.close()


def test_one_connection_serves_streams_and_errors_in_turn(served):
    connection, sockets = connect(served), set()
    for body in ('{"prompt": "a", "stream": true}', "[", '{"prompt": "a\\ud83d"}'):
        post(connection, body)
        sockets.add(connection.sock)
        response = connection.getresponse()
        response.read()
    assert (len(sockets), response.status) == (1, 200)
    connection.close()


def test_a_client_that_hangs_up_cancels_its_generation(served, tap):
    tap.is_holding = True
    post(connection := connect(served), '{"prompt": "a"}')
    (generation,) = tap.wait_for(1)
    connection.sock.shutdown(socket.SHUT_WR)
    assert connection.sock.recv(1) == b""
    assert generation.is_over and not generation.tokens
    connection.close()


def test_a_full_queue_refuses_until_there_is_room(other, monkeypatch):
    monkeypatch.setattr(service, "MAX_WAITING", 0)
    with other().serving(max_batch=1) as served:
        with served.service.answering(service.TextParameters(prompt="a"), None):
            assert refusal(served.text).status_code == 429
        assert served.text() == served.stock(None, "Hi", 8)


def test_an_adapter_is_downloaded_once_and_removed_when_others_have_come(served, monkeypatch):
    shutil.copytree(served.folder / "2", served.folder / "20")
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(served.text, [20] * 4)) == {served.stock(2, "Hi", 8)}
    assert served.downloads.count(20) == 1
    monkeypatch.setattr(store, "MAX_KEPT", 1)
    served.text(1)
    refusal(served.text, 1, max_tokens=1000)
    assert not (served.unpacked / "20").exists()


def test_a_missing_or_broken_adapter_fails_only_its_own_requests(other):
    fixture = other()
    fixture.add(1)
    shutil.copy(fixture.add(2, r=2) / "adapter_config.json", fixture.add(3))
    with fixture.serving() as served:
        assert refusal(served.text, 9).code == "model_not_found"
        for number in (None, 1):
            assert refusal(served.complete, 3, stream=True).code == "adapter_not_loaded"
            assert served.text(number) == served.stock(number, "Hi", 8)
    with pytest.raises(TrainingError, match="Adapter 3 can't be loaded"), fixture.serving(adapters=[3]):
        pass
