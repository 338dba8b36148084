"""Requests that share the engine. Each test acts at a given token, so that none depends on timing."""

import contextlib
import shutil

import pytest
import torch

from trainer.errors import TrainingError
from trainer.serving import batching, loading
from trainer.serving.errors import RequestError
from trainer.serving.generation import Generation
from trainer.serving.parameters import TextParameters

PROMPTS = ["Hi", "A much longer prompt than the others have", "Some words", "x"]


class Run:
    """Submits generations from inside the engine's own thread, and records every pass of the model."""

    def __init__(self, served, monkeypatch):
        self.served, self.passes, self.order, self._due = served, [], [], {}
        self._held, self._stack = [], contextlib.ExitStack()
        self._submit, add = served.service.engine.submit, Generation.add
        monkeypatch.setattr(served.service.engine, "submit", self._held.append)

        def adding(generation, token):
            self.order.append(generation)
            for action in self._due.pop((generation, len(generation.tokens) + 1), ()):
                action()
            add(generation, token)

        monkeypatch.setattr(Generation, "add", adding)
        self._stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(self._watch))
        self.on_pass = lambda shape: None

    def _watch(self, module, given):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings == len(self.served.tokenizer):
            self.passes.append(tuple(given[0].shape))
            self.on_pass(given[0].shape)

    def make(self, number, prompt, count, **more):
        asked = TextParameters(**{"prompt": prompt, "max_tokens": count, "temperature": 0, **more})
        self._stack.enter_context(self.served.service.answering(asked, number))
        return self._held[-1]

    def at(self, generation, count, action):
        self._due.setdefault((generation, count), []).append(action)

    def join(self, first, count, *others):
        """Submit `others` when `first` gets its token number `count`."""
        self.at(first, count, lambda: [self._submit(one) for one in others])

    def finish(self, first, *others):
        """Start `first`, and return the tokens or the error of each."""
        self._submit(first)
        return [self.result(one) for one in (first, *others)]

    def result(self, generation):
        tokens = []
        while len(tokens) < generation.max_tokens and not set(tokens[-1:]) & set(generation.stop_ids):
            tokens.append(generation.output.get(timeout=120))
            if isinstance(tokens[-1], RequestError):
                return tokens[-1]
        return tokens

    def together(self, numbers, **more):
        """Let three requests of different lengths join a first, and return their tokens and stock PEFT's."""
        cases = list(zip(numbers, PROMPTS, (16, 6, 12, 9), strict=True))
        expected = [self.served.stock_tokens(*case) for case in cases]
        self.passes.clear()
        first, *others = (self.make(*case, **more) for case in cases)
        self.join(first, 2, *others)
        return self.finish(first, *others), expected


@pytest.fixture
def run_on(monkeypatch):
    with contextlib.ExitStack() as stack:

        def start(served):
            run = Run(served, monkeypatch)
            stack.push(run._stack)
            return run

        yield start


@pytest.fixture
def run(served, run_on):
    return run_on(served)


def test_a_mixed_padded_batch_gives_stock_pefts_answers_and_reads_each_prompt_once(run):
    made, expected = run.together([1, None, 2, 1])
    assert made == expected
    assert (4, 1) in run.passes and run.passes[-1] == (1, 1)
    assert sum(rows for rows, width in run.passes if width > 1) == 4


@pytest.mark.parametrize(
    ("architecture", "config", "whole"),
    [
        ("gpt2", {}, None),
        ("mistral", {"sliding_window": 6}, None),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}, None),
        ("llama", {}, ["lm_head"]),
        ("llama", {}, ["norm"]),
    ],
)
def test_other_caches_and_whole_modules_give_stock_pefts_answers(other, run_on, architecture, config, whole):
    fixture = other(architecture, **config)
    for number in (1, 2):
        fixture.add(number, modules_to_save=whole)
    with fixture.serving() as served:
        made, expected = run_on(served).together([1, None, 2, 1])
    assert made == expected


def test_a_seeded_sample_is_the_same_alone_and_in_a_batch(run):
    def sampled(**more):
        return run.make(1, "Hi", 12, temperature=1.5, **more)

    (alone,) = run.finish(sampled(seed=1))
    first, *others = sampled(seed=2), sampled(seed=1), sampled(top_p=0), sampled()
    run.join(first, 1, *others)
    reseeded, same, narrow, unseeded = run.finish(first, *others)
    assert reseeded != alone == same != unseeded
    assert narrow == run.served.stock_tokens(1, "Hi", 12) != alone


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty"])
def test_a_penalty_changes_how_often_tokens_repeat(run, penalty):
    fewer, more = (run.finish(run.make(None, "Hi", 30, **{penalty: size}))[0] for size in (2, -2))
    assert len(set(fewer)) > len(set(more))


def test_a_short_request_gets_a_turn_in_a_batch_that_is_full_of_long_ones(run, monkeypatch):
    monkeypatch.setattr(batching, "TURN_TOKENS", 5)
    first, *others = (run.make(1, "Hi", 20) for _ in range(4))
    short = run.make(2, "x", 2)
    run.join(first, 1, *others, short)
    *long, _ = run.finish(first, *others, short)
    assert max(rows for rows, _ in run.passes) == 4
    assert run.order[::-1].index(short) > 40
    assert long == [run.served.stock_tokens(1, "Hi", 20)] * 4


def test_a_cancelled_generation_leaves_the_batch(run):
    kept, cancelled = run.make(1, "Hi", 12), run.make(2, "Hi", 500)
    run.join(kept, 1, cancelled)
    run.at(cancelled, 3, lambda: setattr(cancelled, "is_over", True))
    run.finish(kept)
    assert len(cancelled.tokens) == 3 and run.passes[-1] == (1, 1)


def test_out_of_memory_splits_the_batch_and_fails_only_a_request_that_cannot_fit_alone(run):
    def fit(shape):
        if shape[0] > 2 or shape[1] > 30:
            raise torch.OutOfMemoryError

    expected = [run.served.stock_tokens(*case, 10) for case in [(1, "Hi"), (None, "x"), (2, "x")]]
    first, *others = (run.make(*case, 10) for case in [(1, "Hi"), (None, "x"), (2, "x"), (1, "y" * 50)])
    run.on_pass = fit
    run.join(first, 2, *others)
    *made, error = run.finish(first, *others)
    assert (made, error.code) == (expected, "out_of_memory")


def test_adapters_beyond_the_bound_take_the_place_of_idle_ones(other, run_on, monkeypatch):
    monkeypatch.setattr(loading, "MAX_LOADED", 1)
    fixture = other()
    fixture.add(1, target_modules=["q_proj"])
    shutil.copytree(fixture.add(2, r=2), fixture.folder / "3")
    with fixture.serving() as served:
        run = run_on(served)
        made, expected = run.together([1, 2, 3, 1])
    assert made == expected
    assert max(rows for rows, _ in run.passes) == 1


def test_vllm_is_refused_where_it_cannot_run(other):
    with pytest.raises(TrainingError, match="needs a card"), other().serving(engine="vllm"):
        pass
