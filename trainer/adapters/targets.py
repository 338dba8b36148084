"""Chooses the layers that get LoRA and the modules that are trained whole, so that stock PEFT loads both."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from gpufleet.adapter_spec import AdapterSpec

from ..errors import TrainingError
from .peft_check import peft_objection


@dataclass(frozen=True)
class Layer:
    name: str
    module: torch.nn.Module
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Targets:
    layers: Sequence[Layer] = ()
    names: Sequence[str] = ()
    """The `target_modules` by which PEFT finds exactly these layers."""
    whole: Sequence[tuple[str, torch.nn.Module]] = ()
    """The modules that `modules_to_save` names."""
    notes: Sequence[str] = ()
    """Sentences for the log, on weights that get no LoRA though one might expect it."""


def linear_layers(model: Any) -> list[Layer]:
    """List the layers that can take LoRA: the linear ones, but for the output head."""
    head = model.get_output_embeddings()
    return [
        Layer(name, module, *_widths(module))
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head and _is_plain(module)
    ]


def choose(model: Any, settings: AdapterSpec) -> Targets:
    """Resolve `target_modules` and `modules_to_save` on a model, which may be on the meta device."""
    whole = _whole_modules(model, settings)
    wanted = [] if "all-linear" in settings.target_modules else list(settings.target_modules)
    unreachable = _unreachable(model, whole, experts_only=bool(wanted))
    layers = _matching(model, settings.target_modules, whole, unreachable)
    if not whole and not _unreachable(model, whole, experts_only=False):
        # PEFT's special cases are all for other kinds of weights, and asking it takes a second or two.
        return Targets(layers, _shortest_names(model, layers))

    def names_and_objection(layers: Sequence[Layer]) -> tuple[list[str], str]:
        # In a mixture of experts, PEFT takes some endings for the fused experts.
        full = [layer.name for layer in layers]
        for names in (_shortest_names(model, layers), full):
            if not (objection := peft_objection(model, names, full, settings.modules_to_save)):
                break
        return names, objection

    names, objection = names_and_objection(layers)
    if not objection:
        return Targets(layers, names, whole, unreachable)
    kinds = _last_parts(layer.name for layer in layers)
    refused = [
        kind for kind in kinds if names_and_objection([one for one in layers if ends_in(one.name, [kind])])[1]
    ]
    if refused == kinds and whole:
        raise TrainingError(f"adapter.modules_to_save: PEFT could not load such an adapter. ({objection})")
    if not wanted and (layers := [layer for layer in layers if not ends_in(layer.name, refused)]):
        names, objection = names_and_objection(layers)
    if objection:
        raise TrainingError(
            f"adapter.target_modules: PEFT could not load an adapter on {', '.join(refused or kinds)} of "
            f"this model. Name other layers. ({objection})"
        )
    note = f"No LoRA goes on {', '.join(refused)}, which PEFT does not support in this architecture."
    return Targets(layers, names, whole, [note, *unreachable])


def never_called() -> TrainingError:
    return TrainingError(
        "adapter.target_modules: the model never calls those layers on text, so nothing would be learned. "
        "Name others, or leave it out."
    )


def ends_in(name: str, endings: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def _shortest_names(model: Any, layers: Sequence[Layer]) -> list[str]:
    """Return the layers' name endings if PEFT would match no other module by them, else their full names."""
    names = [layer.name for layer in layers]
    endings = _last_parts(names)
    return (
        endings if [name for name, _ in model.named_modules() if ends_in(name, endings)] == names else names
    )


def _matching(
    model: Any, given: Sequence[str], whole: Sequence[tuple[str, torch.nn.Module]], notes: Sequence[str]
) -> list[Layer]:
    """Return the layers whose names end in one of `given`, by default all, less those trained whole."""
    every, wanted = linear_layers(model), [name for name in given if name != "all-linear"]
    free = [layer for layer in every if not _is_within(layer.name, whole)]
    unmatched = [name for name in wanted if not any(ends_in(layer.name, [name]) for layer in free)]
    if both := [name for name in unmatched if any(ends_in(layer.name, [name]) for layer in every)]:
        raise TrainingError(
            f"adapter.target_modules: {', '.join(both)} is trained whole, by modules_to_save. "
            "Remove it from one of the two."
        )
    if every and not free:
        raise TrainingError("adapter.modules_to_save: leaves no layer for LoRA. Name fewer modules.")
    if unmatched or not every:
        existing = ", ".join(_last_parts(layer.name for layer in free)) or "none"
        problem = f"{', '.join(unmatched)} matches no layer" if unmatched else "there is no layer to train"
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        if any(module in ends and ends_in(name, unmatched) for name, module in model.named_modules()):
            notes = ["To train the embeddings or the output head, name them in modules_to_save.", *notes]
        raise TrainingError(
            " ".join(
                [f"adapter.target_modules: {problem}. Those that can be trained are: {existing}.", *notes]
            )
        )
    return [layer for layer in free if not wanted or "all-linear" in given or ends_in(layer.name, wanted)]


def _whole_modules(model: Any, settings: AdapterSpec) -> list[tuple[str, torch.nn.Module]]:
    having_weights = [
        (name, module)
        for name, module in model.named_modules()
        if name and any(True for _ in module.parameters())
    ]
    found = [(name, module) for name, module in having_weights if ends_in(name, settings.modules_to_save)]
    for wanted in settings.modules_to_save:
        if not any(ends_in(name, [wanted]) for name, _ in found):
            leaves = (name for name, module in having_weights if not any(True for _ in module.children()))
            raise TrainingError(
                f"adapter.modules_to_save: {wanted} matches no module that has weights. "
                f"This model has: {', '.join(_last_parts(leaves))}."
            )
    is_quantized = settings.quantize != "none" or getattr(model.config, "quantization_config", None)
    quantized = {layer.module for layer in linear_layers(model)} if is_quantized else set()
    for name, module in found:
        if _is_within(name.rpartition(".")[0], found):
            raise TrainingError(
                f"adapter.modules_to_save: {name} lies inside another module that it names. Keep only one."
            )
        if quantized.intersection(module.modules()) or not all(
            weights.is_floating_point() for weights in module.parameters()
        ):
            raise TrainingError(
                f"adapter.modules_to_save: {name} is quantized, so it can't be trained whole. Remove it, or "
                "use a base that is not quantized."
            )
    return found


def _unreachable(model: Any, whole: Sequence[tuple[str, torch.nn.Module]], experts_only: bool) -> list[str]:
    """Describe the weight matrices that are in no linear layer, apart from embeddings and the head."""
    known = {layer.module for layer in linear_layers(model)} | {model.get_output_embeddings()}
    sizes: Counter[str] = Counter()
    for name, module in model.named_modules():
        if module in known or isinstance(module, torch.nn.Embedding) or _is_within(name, whole):
            continue
        for own, weights in module.named_parameters(recurse=False):
            is_matrix = sum(size > 1 for size in weights.shape) > 1 and "bias" not in own
            if is_matrix and ("expert" in name or not experts_only):
                kind = re.sub(r"^.*\.\d+\.", "", f"{name}.{own}").removesuffix(".weight")
                sizes[kind] += weights.numel()
    if not sizes:
        return []
    share = sizes.total() / model.num_parameters()
    listed = ", ".join(kind for kind, _ in sizes.most_common(8)) + (" and others" if len(sizes) > 8 else "")
    amount = f"{share:.0%}" if share >= 0.01 else "under 1%"
    return [f"No LoRA goes on {listed} ({amount} of the model's weights), which are not plain linear layers."]


def _is_within(name: str, modules: Sequence[tuple[str, torch.nn.Module]]) -> bool:
    return any(f"{name}.".startswith(f"{outer}.") for outer, _ in modules)


def _is_plain(module: torch.nn.Module) -> bool:
    """Tell whether a linear layer is ordinary, and neither an expert router nor a grouped product."""
    return not re.search("Router|Grouped", type(module).__name__)


def _last_parts(names: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def _widths(module: Any) -> tuple[int, int]:
    return (module.nx, module.nf) if isinstance(module, Conv1D) else (module.in_features, module.out_features)
