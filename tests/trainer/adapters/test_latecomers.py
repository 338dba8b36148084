"""A job that joins a running base has its data tokenised while the others train on."""

import queue
import threading

from tests.support.training import CPU, distance, train
from tests.support.waiting import until
from trainer.adapters.base import load_base, load_outline
from trainer.adapters.data import Data
from trainer.adapters.engine import Engine
from trainer.adapters.latecomers import tokenised_meanwhile


def test_the_others_take_steps_until_its_data_is_ready_and_bad_data_fails_it_alone(job, monkeypatch):
    first, late, bad = job(steps=10**6, max_length=48), job(steps=2), job(dataset="missing.jsonl")
    engine, tokenise = Engine(load_base(first.config.settings, CPU), "auto"), Data.of
    engine.admit(first)

    def slowly(*given):
        steps = len(first.stepped_s)
        until(lambda: len(first.stepped_s) > steps + 2)
        return tokenise(*given)

    arriving = queue.Queue()
    with monkeypatch.context() as patch:
        patch.setattr(Data, "of", slowly)
        ready = tokenised_meanwhile(arriving, load_outline(first.config.settings), lambda: True)
        training = threading.Thread(target=engine.run, args=[ready])
        training.start()
        for one in (bad, late, None):
            arriving.put(one)
        try:
            until(lambda: late.exit_code is not None)
        finally:
            first.stop.set()
            training.join()
    assert (bad.exit_code, first.exit_code) == (1, 143) and "missing.jsonl" in bad.log
    assert distance(late.weights, train(job(steps=2)).weights) < 1e-3
