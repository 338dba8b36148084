"""The model server on a real card, with each engine."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.tiny import save_tiny_model

try:
    import httpx2
except ModuleNotFoundError:
    pytest.skip("a model server needs an HTTP client, to fetch its adapters", allow_module_level=True)

from tests.trainer.serving.harness import KEY, Fixture, header

# vLLM's kernels take no smaller heads.
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.1}
CASES = [(number, prompt) for number in (None, 1, 2) for prompt in ("Hi", "A longer prompt", "1 + 1 =")]


@pytest.fixture
def fixture(tmp_path):
    import torch

    made = Fixture(save_tiny_model(tmp_path / "base", **SHAPE), tmp_path, "cuda")
    made.add(1, r=8, lora_alpha=32)
    made.add(2, r=16, lora_alpha=16, use_rslora=True, target_modules=["v_proj", "down_proj"])
    yield made
    torch.cuda.set_per_process_memory_fraction(1.0)


def ask(served, number, prompt, **more):
    body = {"prompt": prompt, "temperature": 0, **more}
    headers = {"Authorization": f"Bearer {KEY}", **header(number)}
    response = httpx2.post(f"{served.url}/v1/completions", json=body, headers=headers, timeout=300)
    assert response.status_code == 200, response.text
    return json.loads(response.text)["choices"][0]["text"]


def answers(served, count):
    with ThreadPoolExecutor(len(CASES)) as pool:
        return list(pool.map(lambda case: ask(served, *case, max_tokens=count), CASES))


def test_transformers_gives_stock_pefts_answers_and_repeats_a_seeded_sample(fixture):
    with fixture.serving(vram_mb=4096, adapters=[1], engine="transformers", precision="fp32") as served:
        assert answers(served, 12) == [served.stock(*case, 12) for case in CASES]
        one, same, other = (ask(served, 1, "Hi", temperature=1, top_p=0.9, seed=seed) for seed in (1, 1, 2))
        assert one == same != other


def test_vllm_answers_with_the_right_adapter(fixture, capsys):
    pytest.importorskip("vllm")
    with fixture.serving(vram_mb=8192, adapters=[1], engine="vllm", max_length=256) as served:
        made = answers(served, 3)
    assert "with vLLM" in capsys.readouterr().out
    # In bf16 a near tie may go the other way. A wrong adapter would miss all three of its prompts.
    assert sum(text != served.stock(*case, 3) for text, case in zip(made, CASES, strict=True)) <= 2
