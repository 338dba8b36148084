"""Adapters behind /openai/v1, with OpenAI's own client and stock PEFT."""

from concurrent.futures import ThreadPoolExecutor

import openai
import peft
import pytest
import transformers
from playwright.sync_api import expect

from gpufleet.client import Client
from tests.support import stalls
from tests.support.browser import log_in
from tests.support.tiny import save_tiny_model
from tests.support.training import write_sums

CHAT = [{"role": "user", "content": "1 + 2"}]
OWN_TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}{{ '[assistant] ' if add_generation_prompt }}"  # noqa: E501


def stock_answer(base, adapter=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter)
        if (own := adapter / "chat_template.jinja").exists():
            tokenizer.chat_template = own.read_text()
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    made = model.generate(**prompt, do_sample=False, max_new_tokens=24)
    return tokenizer.decode(made[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_three_adapters_on_one_base_answer_as_stock_peft_does_also_after_a_rest(new_lab, browser, tmp_path):
    lab = new_lab()
    lab.add_worker("birch", "--simulate", "rtx-4090:24564", "--cpus", 4)
    client, base = (
        Client(lab.url, lab.connection.token),
        save_tiny_model(tmp_path / "tiny", initializer_range=0.3),
    )
    (tmp_path / "own.jinja").write_text(OWN_TEMPLATE)
    settings = {"base_model": str(base), "dataset": str(write_sums(tmp_path / "sums.jsonl")), "steps": 4}
    runs = [{"lr": 1e-3}, {"lr": 3e-3, "seed": 1}, {"lr": 1e-3, "chat_template": "own.jinja"}]
    sweep = client.submit_sweep({"kind": "adapter", "adapter": settings, "sweep": runs}, base=tmp_path)
    expected = {"tiny": stock_answer(base)}
    for job in map(client.wait, sweep.job_ids):
        client.download(job.id, folder := tmp_path / str(job.id))
        expected[f"adapter-{job.adapter_id}"] = stock_answer(base, folder)
    assert len(set(expected.values())) == 4

    server = lab.cli_json("adapters", "serve", 1, 2, "--idle-limit", "12s", "--max-length", 256, "--no-wait")
    server = lab.wait_for(server["id"], lambda job: job["started_at"])
    [card] = server["attempts"][0]["gpus"]
    assert not card["whole"] and card["vram_mb"] < 2048
    api = openai.OpenAI(base_url=server["service"]["url"], api_key=lab.connection.token, max_retries=0)

    def ask(model, stream=False):
        answer = api.chat.completions.create(
            model=model, messages=CHAT, temperature=0, max_tokens=24, stream=stream
        )
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
        return answer.choices[0].message.content

    with stalls.stalled_commands(lab.connection, server["id"], 1, ["cat"]):  # So that it is not idle yet.
        with pytest.raises(openai.NotFoundError, match="gpufleet adapters serve"):
            ask("adapter-3")
        assert [job.id for job in client.serve_adapters([3])] == [server["id"]]
        with ThreadPoolExecutor(8) as threads:
            assert (
                list(threads.map(ask, [*expected] * 2, [False] * 4 + [True] * 4)) == [*expected.values()] * 2
            )
        with pytest.raises(openai.BadRequestError, match=r"256 tokens.*has 300"):
            api.completions.create(model="adapter-1", prompt="x" * 300)

    assert lab.ended(server["id"])["reason"] == "expired"
    assert lab.node("birch")["gpus"][0]["vram_reserved_mb"] == 0
    lab.http.put("/adapters/3/tags", json={"tags": ["tutor"]})
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(ask, ["Tutor", "tiny"])) == [expected["adapter-3"], expected["tiny"]]
    assert len(lab.get("/jobs", kind="model_server")["items"]) == 2

    page = log_in(browser, lab)
    page.goto("/adapters/2")
    page.fill("#message", CHAT[0]["content"])
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#message")).to_have_value("", timeout=180_000)
    shown = page.locator("#chat-turns .pair p").all_text_contents()
    # Its answers run on, so a character that was cut in two at the end is whole.
    assert [
        text.startswith(expected[name].rstrip("\ufffd"))
        for text, name in zip(shown, ("tiny", "adapter-2"), strict=True)
    ] == [True, True]
