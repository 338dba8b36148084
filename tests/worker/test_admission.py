"""The wait for memory before a launch."""

from types import SimpleNamespace

from gpufleet.wire import CardReading, CardShare
from worker.launch import admission


def order(ram_mb=None, vram_mb=None):
    cards = [CardShare(uuid="a", vram_mb=vram_mb, whole=False, needs_free_mb=vram_mb)] if vram_mb else []
    return SimpleNamespace(ram_mb=ram_mb, cards=cards)


def wait(available_mb, timeout_s=20):
    """`available_mb` is a function of the time. Returns what is short, the times read at, and the notices."""
    clock, read_at, said = [0.0], [], []

    def shortfall():
        read_at.append(clock[0])
        return admission.ram_shortfall(order(ram_mb=8192), [], available_mb(clock[0]))

    def sleep(seconds):
        clock[0] += seconds
        return False

    return (
        admission.wait_for_memory(shortfall, timeout_s, said.append, sleep, lambda: clock[0]),
        read_at,
        said,
    )


def test_ram_that_is_there_at_once_costs_no_wait():
    assert wait(lambda _: 9000) == ("", [0], [])


def test_ram_that_an_exiting_job_still_holds_is_waited_for():
    short, read_at, _ = wait(lambda time_s: 9000 if time_s >= 1 else 1024)
    assert (short, read_at) == ("", [0, 0.25, 0.5, 0.75, 1])


def test_the_wait_ends_after_20_s_with_the_numbers_and_says_so_every_5_s():
    short, read_at, said = wait(lambda _: 1024)
    assert short == "it needs 8 GiB of RAM and 1 GiB is available"
    assert read_at[-1] == 20
    assert [text.split("(")[1].split()[0] for text in said] == ["0", "5", "10", "15"]


def test_a_wait_of_zero_is_one_reading():
    short, read_at, _ = wait(lambda _: 1024, timeout_s=0)
    assert short and read_at == [0]


def test_an_unreadable_probe_ends_the_wait():
    assert wait(lambda time_s: None if time_s else 1024)[:2] == ("", [0, 0.25])


def test_on_unified_memory_ram_and_vram_draw_on_one_pool():
    job, cards = order(ram_mb=3072, vram_mb=3072), [CardReading(uuid="a", index=0, unified=True)]
    assert "6 GiB" in admission.ram_shortfall(job, cards, 5000)
    assert not admission.ram_shortfall(job, cards, 6200)


def test_a_card_that_filled_up_or_went_since_placement_is_short():
    card = CardReading(uuid="a", index=0, vram_total_mb=81920, vram_used_mb=79 * 1024)
    assert "1 GiB is free" in admission.vram_shortfall(order(vram_mb=20480), [card])
    assert not admission.vram_shortfall(order(vram_mb=1024), [card])
    assert "no longer lists" in admission.vram_shortfall(order(vram_mb=1024), [])
