"""The ways to hold a fine-tune's base: whole, sharded, streamed or in 4 bits; and which to take."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import scheduler
from fleet.adapters import step_times
from fleet.adapters.step_times import Work
from fleet.cluster import to_scheduler
from fleet.diagnostics import links
from gpufleet import base_layouts, schemas
from gpufleet.describe import counted
from gpufleet.spec import JobSpec
from gpufleet.trainer_config import MARGIN, RUNTIME_MB, Answer, Question
from gpufleet.units import MIB, show_size

MAX_NODES = 8
# What a streaming trainer needs of RAM besides the weights that wait there.
TRAINER_RAM_MB = 4096
# The times are rough, and streaming ties up the host's RAM or disk. So it must beat shards by this much.
_STREAMING_HANDICAP = 1.5
# Half a byte a weight, and a little for the scales.
_4BIT_BYTES = 0.516


@dataclass(frozen=True)
class Option:
    layout: schemas.Layout
    request: scheduler.Request


@dataclass(frozen=True)
class Layouts:
    spec: JobSpec
    request: scheduler.Request
    """As the job asks: without memory, unless it names some."""
    question: Question
    answer: Answer
    nodes: Sequence[scheduler.Node]
    max_cards: float | None = None
    """The most that its owner and its project may hold."""

    def options(self) -> list[Option]:
        found = [self._whole(), *self._sharded(), self._streamed(), *self._in_4_bits()]
        return found if self.answer.window_mb else found[:1]

    def choose(self, options: list[Option], whole_fits: bool) -> tuple[Option | None, str]:
        """Return the option to take, if any can be, and why."""
        assert self.spec.adapter
        must_shard = self.spec.adapter.shard is True
        if whole_fits and not must_shard:
            return options[0], ""
        kinds = ("sharded",) if must_shard else ("sharded", "streamed")
        able = [one for one in options if one.layout.kind in kinds and not one.layout.obstacle]
        if not able:
            return None, ""
        # Cards that a job asked for on one node are put to use for it, with no need of the host's RAM.
        has_its_cards = self.request.gpus > 1 and self.request.nodes == 1 and able[0].layout.kind == "sharded"
        best, *others = able if has_its_cards else sorted(able, key=_weighed_s)
        why = "As shard: true asks," if must_shard else f"The whole base fits no {self._device} for it, so"
        said = f"{why} it is {best.layout.summary}: that {best.layout.figures}."
        for other in others:
            if _weighed_s(other) < _weighed_s(best):
                said += f" With shard: false it may be quicker, {other.layout.in_words()}."
            else:
                how = "be slower" if best.layout.kind == "streamed" else "not be much quicker"
                said += f" It would {how} {other.layout.in_words()}."
        return best, said

    @property
    def _device(self) -> str:
        return "card" if self.request.gpus else "host"

    @property
    def _given_mb(self) -> int | None:
        return (self.request.vram_mb if self.request.gpus else self.request.ram_mb) or None

    @property
    def _work(self) -> Work:
        assert self.spec.adapter
        return Work(self.spec.adapter, self.question, self.answer)

    def _with(self, weights_mb: float, activations_mb: float) -> int:
        """Add the adapter with its gradients, the runtime and the margin."""
        rest_mb = self.answer.adapter_mb * 4 / 3 + RUNTIME_MB[self.question.device]
        return math.ceil((weights_mb + activations_mb + rest_mb) * MARGIN)

    def _least_mb(self, weights_mb: float) -> int:
        """Return what one row needs, with its activations recomputed."""
        return self._with(weights_mb, self.answer.recomputed_mb / self.question.batch_size)

    def _most_mb(self, request: scheduler.Request, least_mb: int) -> int:
        """Return the most memory that the job could get: of nodes in service, if that is enough."""
        if self._given_mb:
            return 0 if scheduler.check_fit(request, self.nodes) else self._given_mb
        able = [node.able_to_run(request) for node in self.nodes]
        in_service_mb = real_largest_mb(request, [node for node in able if not node.unavailable])
        return in_service_mb if in_service_mb >= least_mb else real_largest_mb(request, able)

    def _option(
        self,
        kind: str,
        summary: str,
        request: scheduler.Request,
        least_mb: int,
        wanted_mb: int,
        obstacle: str = "",
    ) -> Option:
        most_mb = self._most_mb(request, least_mb)
        if obstacle:
            obstacle = f"ruled out, as {obstacle}"
        elif most_mb < least_mb:
            show = show_size if least_mb > 1.1 * most_mb else "{:,} MiB".format
            each = " each" * (request.nodes * max(1, request.gpus) > 1)
            has = (
                f"it asks for {show(most_mb)}" if self._given_mb else f"the most to be had is {show(most_mb)}"
            )
            has = has if most_mb else "no node has what it asks for"
            obstacle = f"needs at least {show(least_mb)}{each}, and {has}"
        memory_mb = wanted_mb if obstacle else self._given_mb or max(least_mb, min(wanted_mb, most_mb))
        layout = {"kind": kind, "summary": summary, "nodes": request.nodes, "gpus": request.gpus}
        layout |= {"least_mb": least_mb, "memory_mb": memory_mb, "obstacle": obstacle}
        resources = self.spec.resources
        is_whole = request.exclusive or bool(resources and resources.gpus and resources.vram is None)
        sized = replace(to_scheduler.with_memory(request, memory_mb), exclusive=is_whole)
        return Option(schemas.Layout.model_validate(layout), sized)

    def _able_nodes(self, option: Option) -> list[scheduler.Node]:
        one_node = replace(option.request, nodes=1)
        return [node for node in self.nodes if not scheduler.check_fit(one_node, [node])]

    def _cards(self, option: Option) -> list[scheduler.Card]:
        """List the cards that the option could get, or else all that the job may use."""
        request = option.request
        every = (card for node in self.nodes for card in node.cards) if request.gpus else ()
        cards = [card for card in every if scheduler.type_matches(card.type, request.gpu_types)]
        return [card for card in cards if (card.total_mb or 0) >= option.layout.memory_mb] or cards

    def _tflops(self, option: Option) -> float:
        return step_times.tflops_of(self._cards(option), option.request.cpus)

    def _whole(self) -> Option:
        answer, rows = self.answer, self.question.batch_size
        least_mb = self._with(answer.weights_mb, answer.activations_mb / rows)
        where = (
            f"one {self._device}" if self.spec.batch_cards == 1 else f"each of {self.spec.batch_cards} ranks"
        )
        wanted_mb = self._with(answer.weights_mb, answer.activations_mb)
        obstacle = "shard is true" * (self._work.settings.shard is True)
        option = self._option("whole", f"whole on {where}", self.request, least_mb, wanted_mb, obstacle)
        option.layout.step_s = self._work.whole_s(self._tflops(option))
        return option

    def _in_4_bits(self) -> Iterator[Option]:
        """Offer 4 bits, which is never chosen, as it changes the result. Experts are not quantized."""
        answer, itemsize = self.answer, 4 if self.question.precision == "fp32" else 2
        shrunk_mb = min(answer.weights_mb, answer.active_weights * itemsize / MIB) - answer.head_mb
        weights_mb = answer.weights_mb - max(0, shrunk_mb) * (1 - _4BIT_BYTES / itemsize)
        settings = self._work.settings
        if weights_mb < 0.75 * answer.weights_mb and not (settings.streams or settings.shard is True):
            least_mb, wanted_mb = self._least_mb(weights_mb), self._with(weights_mb, answer.recomputed_mb)
            summary = "in 4 bits, by quantize: 4bit with gradient checkpointing, which changes the result"
            option = self._option("4bit", summary, self.request, least_mb, wanted_mb)
            option.layout.step_s = self._work.quantized_s(self._tflops(option))
            yield option

    def _streamed(self) -> Option:
        settings, answer = self._work.settings, self.answer
        weights_mb = base_layouts.streamed_mb(answer)
        obstacle = "offload is none" * (settings.offload == "none") or "shard is true" * (
            settings.shard is True
        )
        wanted_mb = self._with(answer.weights_mb, answer.activations_mb)
        option = self._option(
            "streamed", "", _current(self.request), self._least_mb(weights_mb), wanted_mb, obstacle
        )
        layout, request = option.layout, option.request
        rows, recomputes, spare_mb = self._work.plan(
            layout.memory_mb / MARGIN - self._with(weights_mb, 0) / MARGIN
        )
        fetched_mb = max(0, answer.weights_mb - weights_mb - spare_mb)
        ram_mb = math.ceil(
            max(1, request.gpus) * (fetched_mb + answer.window_mb + 2 * answer.block_mb + TRAINER_RAM_MB)
        )
        with_ram = replace(request, ram_mb=request.ram_mb or ram_mb)
        from_ram = bool(request.gpus) and settings.offload != "disk" and with_ram.ram_mb >= ram_mb
        if from_ram and not layout.obstacle and scheduler.check_fit(with_ram, self.nodes):
            from_ram = False
        layout.ram_mb = with_ram.ram_mb if from_ram else 0
        layout.summary = f"streamed from {'RAM' if from_ram else 'disk'}"
        layout.step_s = self._work.streamed_s(self._tflops(option), rows, recomputes, fetched_mb, from_ram)
        return Option(layout, with_ram if from_ram else request)

    def _sharded(self) -> list[Option]:
        """Return the fewest cards on one node that hold it, or else the fewest on several."""
        settings, request = self._work.settings, _current(self.request)
        obstacles = {
            "shard is false": settings.shard is False,
            f"offload is {settings.offload}": settings.streams,
            "modules_to_save can't be sharded": bool(settings.modules_to_save),
            "its ddp section asks for a whole base on each rank": bool(self.spec.ddp),
        }
        obstacle = next((words for words, holds in obstacles.items() if holds), "")
        if self.spec.batch_cards > 1:
            return [self._sharded_as(request, obstacle)]
        if not request.gpus:
            return []
        resources = self.spec.resources
        if resources and resources.vram != "auto":
            obstacle = obstacle or "it asks for one card; with vram: auto it may get more"
        first = self._sharded_as(replace(request, gpus=2), obstacle)
        for nodes, gpus in () if obstacle else self._shapes():
            shaped = replace(request, nodes=nodes, gpus=gpus, cpus=max(request.cpus, gpus))
            least_mb = self._least_mb(base_layouts.sharded_mb(self.answer, nodes * gpus))
            if real_largest_mb(shaped, self.nodes) >= least_mb:
                limit = self.max_cards is not None and nodes * gpus > self.max_cards
                return [
                    self._sharded_as(
                        shaped, f"its limit is {counted(self.max_cards or 0, 'card')}" if limit else ""
                    )
                ]
        return [first]

    def _shapes(self) -> list[tuple[int, int]]:
        sizes = sorted({len(node.cards) for node in self.nodes} - {0})
        on_one = [(1, gpus) for gpus in range(2, max(sizes, default=0) + 1)]
        on_several = [
            (nodes, gpus) for nodes in range(2, min(MAX_NODES, len(self.nodes)) + 1) for gpus in sizes
        ]
        return on_one + sorted(on_several, key=lambda shape: (shape[0] * shape[1], shape[0]))

    def _sharded_as(self, request: scheduler.Request, obstacle: str) -> Option:
        answer, ranks = self.answer, request.nodes * max(1, request.gpus)
        weights_mb = base_layouts.sharded_mb(answer, ranks)
        rows_each = math.ceil(self.question.batch_size * self.spec.batch_cards / ranks)
        wanted_mb = self._with(weights_mb, answer.activations_mb * rows_each / self.question.batch_size)
        summary = f"sharded over {counted(ranks, self._device)}" + f" on {request.nodes} nodes" * (
            request.nodes > 1 and request.gpus > 0
        )
        option = self._option("sharded", summary, request, self._least_mb(weights_mb), wanted_mb, obstacle)
        room_mb = option.layout.memory_mb / MARGIN - self._with(weights_mb, 0) / MARGIN
        rows, recomputes, _ = self._work.plan(room_mb, rows_each)
        link = (
            self._link_mbit_per_s(option)
            if request.nodes > 1
            else step_times.mbit_per_s_among(self._cards(option))
        )
        option.layout.step_s = self._work.sharded_s(
            self._tflops(option), ranks, rows_each, rows, recomputes, link
        )
        return option

    def _link_mbit_per_s(self, option: Option) -> float:
        """Return the slowest tested link among the first nodes that could take it, or else a guess."""
        names = [node.name for node in self._able_nodes(option)[:MAX_NODES]]
        tested = (links.mbit_per_s_between(*pair) for pair in combinations(names, 2))
        return min(filter(None, tested), default=step_times.UNTESTED_MBIT_PER_S)


def real_largest_mb(request: scheduler.Request, nodes: Sequence[scheduler.Node]) -> int:
    """Return the most memory that the request could get, by a card's true size and not its nominal one."""
    most_mb = to_scheduler.largest_mb(request, nodes)
    cards = (
        card for node in nodes for card in node.cards if scheduler.type_matches(card.type, request.gpu_types)
    )
    sizes = [card.total_mb for card in cards if request.gpus and card.total_mb and not card.unified]
    return min(most_mb, max((mb for mb in sizes if scheduler.nominal_mb(mb) == most_mb), default=most_mb))


def _weighed_s(option: Option) -> float:
    return (option.layout.step_s or 0) * (_STREAMING_HANDICAP if option.layout.kind == "streamed" else 1)


def _current(request: scheduler.Request) -> scheduler.Request:
    return replace(request, labels={**request.labels, to_scheduler.CURRENT_TRAINER: scheduler.HAS})
