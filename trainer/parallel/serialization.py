"""Stores nested state, such as an optimizer's, as one safetensors file. Peers load it, so it is no pickle."""

import json
from collections import Counter
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ..errors import TrainingError

_TREE = "tree"


def dumps(state: object) -> bytes:
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(_flattened(state, tensors)).encode()
    return safetensors.torch.save(tensors | {_TREE: as_tensor(tree)})


def loads(raw: bytes) -> Any:
    tensors = safetensors.torch.load(raw)
    return _rebuilt(json.loads(tensors[_TREE].numpy().tobytes()), tensors)


def as_tensor(raw: bytes) -> Tensor:
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8)


def standalone(tensor: Tensor) -> Tensor:
    """Return a CPU copy, since safetensors refuses tensors that share memory, as tied weights do."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _flattened(value: object, tensors: dict[str, Tensor]) -> object:
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = standalone(value.to_dense())
        return {"tensor": name}
    if isinstance(value, dict):
        # A function in a scheduler's state is one that every rank has built for itself.
        pairs = [_flattened([key, item], tensors) for key, item in value.items() if not callable(item)]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        items = [_flattened(item, tensors) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TrainingError(
        f"The optimizer's or scheduler's state holds a {type(value).__name__}, which can't be sent or saved. "
        "Keep to tensors, numbers, text, lists and dicts in its state_dict()."
    )


def _rebuilt(node: Any, tensors: dict[str, Tensor]) -> Any:
    match node:
        case {"tensor": name}:
            return tensors[name]
        case {"dict": pairs}:
            return dict(_rebuilt(pairs, tensors))
        case {"counter": pairs}:
            return Counter(dict(_rebuilt(pairs, tensors)))
        case {"tuple": items}:
            return tuple(_rebuilt(items, tensors))
        case list():
            return [_rebuilt(item, tensors) for item in node]
    return node
