"""The sample store's tiers, budgets and read-ahead, and the batch loader that draws on them."""

import contextlib
import random
from collections import Counter

import numpy as np
import pytest
import torch

from gpufleet.ddp_spec import DdpSpec
from gpufleet.hostmemory import Memory
from tests.support.waiting import until
from trainer.parallel.dataloader import BatchLoader
from trainer.parallel.job import Job
from trainer.store import budget, tiers
from trainer.store.cache import SampleCache, is_repeatable
from trainer.store.records import to_record
from trainer.store.tiers import DiskTier, MemoryTier, in_ram, in_vram

CPU = torch.device("cpu")
G = 1024


class Samples:
    """Counts its reads."""

    def __init__(self, noise=lambda: 0):
        self.reads, self._noise = Counter(), noise

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.reads[index] += 1
        image = torch.arange(6).view(2, 3).T * 0.5 + index + self._noise()
        return {"image": image, "mask": torch.tensor([True]), "half": image.bfloat16(), "index": index}


def same_bytes(first, second):
    first, second = to_record(first), to_record(second)
    return first.head == second.head and torch.equal(first.body, second.body)


def room_for(count):
    return count * (to_record(Samples()[0]).nbytes + tiers.ENTRY_BYTES)


@pytest.mark.parametrize(("wanted", "granted"), [(66, 42.75), (43, 43), (40, 40)])
def test_a_cache_budget_with_47_available_and_4_of_headroom(wanted, granted):
    assert budget.cache_budget_mb(wanted * G, 47 * G, 4 * G) == granted * G


def test_the_budgets_are_shares_of_what_the_job_may_use():
    assert budget.cache_budget_mb(G, 4 * G, 4 * G) == 0
    assert budget.ram_budget_mb(Memory(32 * G, 30 * G, G), 0.5) == 16 * G
    assert budget.ram_budget_mb(Memory(32 * G, 5 * G, G), 0.5) == 3.75 * G
    assert budget.ram_budget_mb(Memory(32 * G), 0.5) == 0
    assert [budget.vram_budget_bytes(free, 1000, 0.9) for free in (400, 50)] == [300, 0]


def test_each_step_of_pinning_leaves_the_reserve_really_free():
    # 90 are free in all, but on NUMA nodes of 88 and 2, which the probe gives as 4.
    memory = Memory(128 * G, 120 * G, 4 * G)
    assert budget.may_pin(memory, step_mb=G, reserve_mb=3 * G)
    assert not budget.may_pin(memory, step_mb=2 * G, reserve_mb=3 * G)
    assert not budget.may_pin(Memory(), step_mb=1)
    assert not in_ram(pin=True, probe=lambda: Memory(128 * G, 120 * G, 100))(1024).is_pinned()


def test_every_tier_returns_the_same_bytes_and_holds_what_the_others_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tiers, "SLAB_BYTES", 256)
    samples, ram, vram = (
        Samples(),
        MemoryTier(room_for(12), in_ram(False)),
        MemoryTier(room_for(8), in_vram(CPU)),
    )
    disk = DiskTier(10 * to_record(samples[0]).nbytes, tmp_path)
    with contextlib.closing(SampleCache(samples, ram, disk)) as cache:
        for epoch in range(3):
            samples.reads.clear()
            for index in range(40):
                sample = cache.get(index, CPU)
                assert same_bytes(sample, Samples()[index])
                sample["image"].zero_()
            if epoch == 0:
                cache.open_vram(vram)
    held = [{index for index in range(40) if index in tier} for tier in (vram, ram, disk)]
    assert all(held) and sum(map(len, held)) == len(set.union(*held))
    assert set(samples.reads) == set(range(40)) - set.union(*held) != set()


def test_samples_are_read_ahead_once_even_with_no_room_to_keep_them():
    samples, order = Samples(), [7, 3, 31, 0]
    with contextlib.closing(SampleCache(samples, None, None)) as cache:
        cache.expect(order)
        until(lambda: list(samples.reads) == order)
        assert [cache.get(index, CPU)["index"] for index in order] == order
    assert set(samples.reads.values()) == {1}


def test_an_error_in_reading_ahead_is_raised_where_the_sample_is_used():
    with contextlib.closing(SampleCache(["only"], None, None)) as cache:
        cache.expect([5, 0])
        with pytest.raises(IndexError):
            cache.get(5, CPU)
        assert cache.get(0, CPU) == "only"


@pytest.mark.parametrize(
    "noise", [lambda: torch.rand(()) > 2, random.random, np.random.rand, np.random.default_rng().random]
)
def test_a_data_set_with_randomness_of_its_own_is_noticed(noise):
    assert is_repeatable(Samples()) and not is_repeatable(Samples(noise))


def epochs_of(dataset, transform=None, batch=40, **options):
    """Two epochs, each a list of indices and a list of the first pixel."""
    job = Job(torch.nn.Identity(), dataset, None, transform=transform)
    with contextlib.closing(BatchLoader(job, DdpSpec(**options), CPU, per_node=1)) as loader:
        starts = range(0, loader.length, batch)
        epochs = [[loader.batch(epoch, range(start, start + batch)) for start in starts] for epoch in (0, 1)]
    return [
        [(int(i), float(x[0, 0])) for b in batches for i, x in zip(b["index"], b["image"], strict=True)]
        for batches in epochs
    ]


def test_a_random_data_set_is_cached_only_when_asked():
    first, second = epochs_of(Samples(random.random))
    assert not set(first) & set(second)
    first, second = epochs_of(Samples(random.random), sample_cache=True)
    assert set(first) == set(second)


def test_an_epoch_is_the_permutation_seeded_by_seed_plus_epoch():
    for epoch, drawn in enumerate(epochs_of(Samples(), seed=3, disk_stage_gb=0.001, sample_cache=False)):
        order = torch.randperm(40, generator=torch.Generator().manual_seed(3 + epoch))
        assert [index for index, _ in drawn] == order.tolist()


def test_augment_draws_each_sample_k_times_with_transforms_that_any_rank_would_repeat():
    def jitter(sample):
        return sample | {"image": sample["image"] + torch.rand(()) + random.random() + np.random.rand()}

    first, second = epochs_of(Samples(), jitter, augment=3)
    assert set(Counter(index for index, _ in first).values()) == {3}
    assert len(set(first + second)) == 240
    assert epochs_of(Samples(), jitter, batch=5, augment=3) == [first, second]
    assert not set(first) & set(epochs_of(Samples(), jitter, augment=3, seed=9)[0])
