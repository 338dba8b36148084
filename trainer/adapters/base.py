"""Loads the frozen base model that adapters share, with or without its weights."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from huggingface_hub import constants, get_session, try_to_load_from_cache
from safetensors import SafetensorError
from torch.utils.checkpoint import checkpoint

from gpufleet.adapter_spec import AdapterSpec

from ..errors import TrainingError
from . import attention, quantization
from .architectures import check_causal, check_weights_match, damaged, read_config, unreadable
from .offload import layout
from .targets import Targets, choose, linear_layers

if TYPE_CHECKING:
    from .offload.window import Window


class Base:
    def __init__(self, model: Any, tokenizer: Any, gradient_checkpointing: bool = False) -> None:
        # In evaluation mode throughout: the base's own dropout would make a result depend on its neighbours.
        self.model = model.requires_grad_(False).eval()
        self.tokenizer = tokenizer
        self.head: torch.nn.Module = model.get_output_embeddings()
        embeddings = model.get_input_embeddings().weight
        self.device: torch.device = embeddings.device
        self.dtype: torch.dtype = embeddings.dtype
        self.revision: str | None = None
        """The commit on the Hub that the model was loaded from."""
        self.layers = linear_layers(model)
        self.pass_cost: float = 64
        """What a pass costs whatever its size, in tokens. This is a CPU's; on a card it is measured."""
        self.max_positions: int | None = getattr(
            model.config.get_text_config(), "max_position_embeddings", None
        )
        self.recomputes = gradient_checkpointing
        """Whether gradient checkpointing is on. The library's own switch works in training mode only."""
        self.can_recompute = bool(layout.blocks(model))
        if gradient_checkpointing and not self.can_recompute:
            raise TrainingError(
                "adapter.gradient_checkpointing: this model does not support it. Turn it off."
            )
        for block in layout.blocks(model):
            block.forward = partial(_run_block, weakref.ref(self), block.forward)

        # These are for a base that doesn't fit its device.
        self.layout = ""
        """A sentence for the log on where the weights are."""
        self.window: Window | None = None
        self.ranks = 1
        self.room_mb = 0.0
        """The memory that the process may take on the device."""
        self.keeps_weights = True
        """Whether spare memory holds streamed weights."""

    def max_length(self, settings: AdapterSpec) -> int:
        return min(settings.max_length, self.max_positions or settings.max_length)

    def check(self, settings: AdapterSpec) -> None:
        """Raise TrainingError if `target_modules` or `modules_to_save` is invalid. No weights are needed."""
        self.targets(settings)

    def targets(self, settings: AdapterSpec) -> Targets:
        return choose(self.model, settings)


def _run_block(
    base_of: Callable[[], Base | None], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if (base := base_of()) and base.recomputes:
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
    return forward(*args, **kwargs)


def choose_device() -> torch.device:
    """Return the device to train on. Raise if the job's GPU is unusable, as the CPU would hide the fault."""
    assigned = os.environ.get("CUDA_VISIBLE_DEVICES")
    if assigned == "" or os.environ.get("GPUFLEET_SIMULATED"):
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if assigned and "GPUFLEET_JOB_ID" in os.environ:
        raise TrainingError(
            f"It was given a card, but torch {torch.__version__} can't use it. Run gpufleet doctor there."
        )
    return torch.device("cpu")


def has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def dtype_of(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        precision = "bf16" if has_bf16(device) else "fp32"
    return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[precision]


@contextlib.contextmanager
def reading(settings: AdapterSpec) -> Iterator[dict[str, Any]]:
    """Yield the options for `from_pretrained`, and explain load errors. A model's own code is never run."""
    name = settings.base_model
    if name.startswith(("/", ".")) and not os.path.isdir(name):
        raise TrainingError(
            f"adapter.base_model: {name} is no folder on this host. Copy it there, or give a Hub name."
        )
    transformers.logging.disable_progress_bar()
    options = {"revision": settings.revision or "main", "trust_remote_code": False}
    try:
        yield options | {"local_files_only": bool(_cached_revision(settings)) and not hub_answers()}
    except SafetensorError as error:
        raise damaged(name, str(error)) from None
    except (OSError, ValueError, ImportError) as error:
        raise unreadable(settings, error) from None


def _cached_revision(settings: AdapterSpec) -> str | None:
    if os.path.isdir(settings.base_model):
        return None
    cached = try_to_load_from_cache(settings.base_model, "config.json", revision=settings.revision)
    return Path(cached).parent.name if isinstance(cached, str) else None


def hub_answers() -> bool:
    """Tell whether the Hub is reachable. If it is not, the library would retry for minutes."""
    try:
        get_session().head(constants.ENDPOINT, timeout=10)
    except Exception:  # Its HTTP client, and so the errors, differ between its versions.
        return False
    return True


def read_model(name: str, options: dict[str, Any], **more: Any) -> Any:
    # It also looks for an adapter beside the model, by options of their own.
    beside = {"local_files_only": options["local_files_only"]}
    return transformers.AutoModelForCausalLM.from_pretrained(name, adapter_kwargs=beside, **options, **more)


def load_outline(settings: AdapterSpec) -> Base:
    """Load the base's tokenizer and the shapes of its layers, and none of its weights."""
    with reading(settings) as options:
        config = read_config(settings.base_model, options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(settings.base_model, config=config, **options)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        with contextlib.suppress(OSError):  # A model needn't have this file.
            model.generation_config = transformers.GenerationConfig.from_pretrained(
                settings.base_model,
                revision=options["revision"],
                local_files_only=options["local_files_only"],
            )
    return Base(model, tokenizer, settings.gradient_checkpointing)


def load_base(settings: AdapterSpec, device: torch.device) -> Base:
    dtype = dtype_of(settings.precision, device)
    with reading(settings) as options:
        config = read_config(settings.base_model, options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(settings.base_model, config=config, **options)
        more = quantization.load_options(settings, config, dtype)
        model, report = read_model(
            settings.base_model,
            options,
            config=config,
            dtype=dtype,
            device_map=device,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **more,
        )
    check_weights_match(settings.base_model, model, report)
    quantization.make_trainable(model, dtype)
    return ready_base(settings, model, tokenizer)


def ready_base(settings: AdapterSpec, model: Any, tokenizer: Any) -> Base:
    """Make a base of a model that has its weights, and check that it can be trained."""
    base = Base(model, tokenizer, settings.gradient_checkpointing)
    attention.choose_kernels(model, base.device.type)
    check_causal(settings.base_model, model)
    base.revision = _cached_revision(settings)
    return base
