"""The demo, and with it a real fine-tune of a real model through the whole control plane."""

import io
import zipfile

from playwright.sync_api import expect

from fleet.server.demo import MODEL, examples
from tests.support.browser import log_in
from tests.support.lab import free_port
from tests.support.waiting import until


def answer_loss(model, tokenizer, rows):
    import torch

    losses = []
    for row in rows:
        chat = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        answer = tokenizer(row["answer"]).input_ids
        with torch.no_grad():
            labels = torch.tensor([[-100] * len(prompt) + answer])
            losses.append(model(torch.tensor([prompt + answer]), labels=labels).loss.item())
    return sum(losses) / len(losses)


def test_the_demo_trains_an_adapter_live_that_stock_peft_loads(new_lab, browser, tmp_path):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    lab = new_lab("--demo")
    page = log_in(browser, lab)
    expect(page.locator(".card .tag.simulated")).to_have_count(5)
    expect(page.locator("#active-queued li").first).to_be_visible()
    page.get_by_role("link", name="first-adapter").click()
    chart = page.locator("#charts .panel").first
    until(lambda: chart.count() and 1 < int(chart.get_attribute("data-points")) < 24, timeout_s=400)
    until(lambda: "the adapter is ready" in lab.server.output, lambda: lab.server.output, timeout_s=400)
    expect(chart).to_have_attribute("data-points", "24")

    zipfile.ZipFile(io.BytesIO(lab.http.get("/adapters/1/download").content)).extractall(tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    unseen = [{key: text.replace("Job ", "Job 9") for key, text in row.items()} for row in examples()][:4]
    before = answer_loss(base, tokenizer, unseen)
    assert (
        answer_loss(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), tokenizer, unseen)
        < before / 2
    )


def test_without_the_model_the_demo_names_that_step_and_carries_on(new_lab, tmp_path):
    unreachable = {"HF_HOME": str(tmp_path / "empty"), "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    lab = new_lab("--demo", env=unreachable)
    until(lambda: f"needs the model {MODEL}" in lab.server.output, lambda: lab.server.output, timeout_s=300)
    assert until(lambda: lab.get("/jobs", state="succeeded")["items"])
