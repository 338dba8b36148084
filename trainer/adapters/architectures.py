"""Checks that a model can be fine-tuned here, and explains why one can't be loaded."""

import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from gpufleet.adapter_spec import AdapterSpec

from ..errors import TrainingError

_NOT_CAUSAL = (
    "is not supported: only causal language models are. Choose a decoder-only one, such as Llama or Qwen."
)
_NEEDS_CODE = (
    "is not supported: it needs code of its own, which is never run. Choose a version of it that "
    "transformers supports by itself."
)


def read_config(name: str, options: dict[str, Any]) -> Any:
    """Return the config of a causal language model, and refuse any other."""
    try:
        config = transformers.AutoConfig.from_pretrained(name, **options)
    except ValueError:
        stated, _ = transformers.PreTrainedConfig.get_config_dict(name, **options)
        if stated.get("model_type", "") in transformers.CONFIG_MAPPING:
            raise
        raise _refusal(name, _why_unknown(stated)) from None
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not (
        getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    )
    if (
        config.is_encoder_decoder
        or is_encoder
        or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise _refusal(name, f"has the architecture {config.model_type}, which {_NOT_CAUSAL}")
    return config


def check_causal(name: str, model: Any) -> None:
    """Refuse a model in which a token sees those after it. It would copy its labels, and learn nothing."""
    embedded: list[torch.Tensor] = []

    def follow(_: Any, __: Any, result: torch.Tensor) -> torch.Tensor:
        embedded.append(result.detach().requires_grad_())
        return embedded[-1].clone()

    embeddings = model.get_input_embeddings()
    tokens = torch.arange(5, 8, device=embeddings.weight.device)[None]
    with embeddings.register_forward_hook(follow), torch.enable_grad():
        first = model(input_ids=tokens, use_cache=False).logits[0, 0]
    if not (embedded and first.requires_grad):
        return
    # Unlike a difference between two passes, this gradient is zero whatever the rounding.
    (gradient,) = torch.autograd.grad(first.max(), embedded[0], materialize_grads=True)
    influence = gradient.flatten(0, -2).float().norm(dim=1)
    # Some models put tokens of their own before the text.
    if len(influence) >= tokens.numel() and influence[-2:].max() > 1e-4 * influence[:-2].max():
        raise _refusal(name, f"lets tokens attend to later ones, and so {_NOT_CAUSAL}")


def check_weights_match(name: str, model: Any, report: dict[str, Any]) -> None:
    """Refuse files that don't match the config. The loader only reports that, and makes up the rest."""
    problems = [f"{key} is missing" for key in sorted(report["missing_keys"])]
    for key, found, wanted in sorted(report["mismatched_keys"]):
        problems.append(f"{key} has the shape {list(found)} and should have {list(wanted)}")
    # Some models have further blocks that predict more tokens at once, which transformers leaves out.
    if not any(value and re.search("nextn|mtp", key) for key, value in model.config.to_dict().items()):
        kinds = {re.sub(r"\d+", "", key) for key in model.state_dict()}
        extra = (key for key in sorted(report["unexpected_keys"]) if re.sub(r"\d+", "", key) in kinds)
        problems += [f"{key} is of a block that the config lacks" for key in extra]
    if problems:
        others = f", and {len(problems) - 1} more are wrong" * (len(problems) > 1)
        raise _refusal(
            name,
            f"has weights that don't match its config.json: {problems[0]}{others}. "
            "Copy or download the whole model again.",
        )


def damaged(name: str, detail: str) -> TrainingError:
    return _refusal(
        name, f"has a weights file that is cut short or damaged. Copy or download it again. ({detail})"
    )


def unreadable(settings: AdapterSpec, error: Exception) -> TrainingError:
    """Explain an error that transformers raised while it read the base model."""
    name, causes = settings.base_model, list(_causes(error))
    detail = str(error).strip().partition("\n")[0][:200]
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return _refusal(
            name,
            f"is gated. Accept its licence at https://huggingface.co/{name}, and give the job a token of "
            "that account as HF_TOKEN, with secrets: [HF_TOKEN].",
        )
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        return TrainingError(
            f"adapter.revision: {name} has no branch, tag or commit {settings.revision}. Correct it."
        )
    if any(isinstance(cause, RepositoryNotFoundError) for cause in causes):
        return _refusal(name, "is not on the Hub. Check its name. If it is private, give the job HF_TOKEN.")
    if isinstance(error, ImportError):
        return _refusal(name, f"needs a package that this host lacks. Install it there. ({detail})")
    if "custom code" in str(error):
        return _refusal(name, _NEEDS_CODE)
    return TrainingError(
        f"adapter.base_model: can't load {name}. Check its name, that it has weights and a tokenizer, and "
        f"that this host reaches huggingface.co or has it cached. ({detail})"
    )


def _why_unknown(stated: dict[str, Any]) -> str:
    if "auto_map" in stated:
        return _NEEDS_CODE
    if "model_type" in stated:
        return (
            f"has the architecture {stated['model_type']}, which is not supported by transformers "
            f"{transformers.__version__} on this host. Upgrade transformers, or choose another model."
        )
    return (
        "has no config.json that names an architecture. Give a whole model in the format of transformers, "
        "not an adapter or a GGUF file."
    )


def _refusal(name: str, problem: str) -> TrainingError:
    return TrainingError(f"adapter.base_model: {name} {problem}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
