import contextlib
import threading

import openai
import pytest
import torch
import transformers

from tests.support.tiny import save_tiny_model
from tests.trainer.serving.harness import KEY, Fixture, header

OWN_TEMPLATE = (
    "{% for tool in tools or [] %}[tool {{ tool.function.name }} {{ tool.function.description }} "
    "{{ tool.function.parameters | tojson }}]{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ '<tool_call>' + call.function.name + call.function.arguments + '</tool_call>' }}"
    "{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ '<think>' if enable_thinking }}{% endif %}"
)


class Served(Fixture):
    @contextlib.contextmanager
    def serving(self, **spec):
        with (
            super().serving(**spec),
            openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0) as self.client,
        ):
            yield self

    def chat(self, number=None, messages="Hi", **more):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        options = {"model": "m", "temperature": 0, "max_tokens": 8, **more}
        return self.client.chat.completions.create(messages=messages, extra_headers=header(number), **options)

    def complete(self, number=None, prompt="Hi", **more):
        options = {"model": "m", "temperature": 0, "max_tokens": 8, **more}
        return self.client.completions.create(prompt=prompt, extra_headers=header(number), **options)

    def text(self, *args, **more):
        return self.complete(*args, **more).choices[0].text


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """A running server. Its base has a repetition penalty, and never ends an answer by itself."""
    torch.set_num_threads(1)
    folder = tmp_path_factory.mktemp("served")
    base = save_tiny_model(folder / "base", initializer_range=0.3)
    transformers.GenerationConfig(
        eos_token_id=256, repetition_penalty=1.3, suppress_tokens=[256], do_sample=True, top_k=2
    ).save_pretrained(base)
    fixture = Served(base, folder)
    fixture.add(1)
    fixture.add(2, r=8, target_modules=["q_proj", "down_proj"], use_rslora=True)
    fixture.add(3, OWN_TEMPLATE, {"thinking": True})
    fixture.add(4, summary={"prompt_format": "plain text"})
    with fixture.serving(adapters=[1], max_length=600, max_batch=4):
        yield fixture


@pytest.fixture
def other(tmp_path):
    """Makes the fixture of another tiny base."""
    torch.set_num_threads(1)
    return lambda *args, **config: Served(
        save_tiny_model(tmp_path / "base", *args, initializer_range=0.3, **config), tmp_path
    )


class Tap:
    """Records what is submitted to a service's engine, and can hold it back or answer in its place."""

    def __init__(self, engine, monkeypatch):
        self.generations, self.script, self.is_holding = [], None, False
        self.submit, self._changed = engine.submit, threading.Condition()
        monkeypatch.setattr(engine, "submit", self._take)

    def _take(self, generation):
        with self._changed:
            self.generations.append(generation)
            if self.script is not None:
                for token in self.script:
                    generation.add(token)
            elif not self.is_holding:
                self.submit(generation)
            self._changed.notify_all()

    def wait_for(self, count):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.generations) >= count, 120)
        return self.generations


@pytest.fixture
def tap(served, monkeypatch):
    return Tap(served.service.engine, monkeypatch)
