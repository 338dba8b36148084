"""Telling from a metric's name whether more or less of it is better. An unknown name is not guessed."""

import re
from typing import Literal

Direction = Literal["max", "min"]
_LESS = r"loss(es)?|err(or)?|r?mse|mae|mape|nll|ppl|perplexity|bp[bc]|[cw]er|fid|lpips|ece|latency|regret"
_HELD_OUT = ("val", "valid", "validation", "eval", "dev", "test")
_MORE = (
    r"acc(uracy)?\d*|top\d+|f1|(roc)?auc|auroc|auprc|(sacre)?bleu\d*|rouge\w*|meteor|rewards?|precision|recall|"
    r"m?iou|m?ap\d*|dice|psnr|ssim|r2|ndcg|mrr|mcc|em|pearson|spearman"
)


def direction_of(metric: str) -> Direction | None:
    """Go by the name's words. A loss or an error of anything, such as `iou_loss`, is to be small."""
    parts = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", metric)
    words = re.findall(r"[a-z0-9]+", parts.lower())
    if any(re.fullmatch(_LESS, word) for word in words):
        return "min"
    return "max" if words[-1:] == ["score"] or any(re.fullmatch(_MORE, word) for word in words) else None


def default_metric(names: list[str]) -> str | None:
    """Choose what ranks a sweep that has no goal: a validation loss, any loss, or else the first metric."""

    def preference(name: str) -> tuple[bool, bool, int]:
        words = set(re.findall(r"[a-z]+", name.lower()))
        is_held_out = "loss" in words and not words.isdisjoint(_HELD_OUT)
        return not is_held_out, "loss" not in words, len(words) if "loss" in words else 0

    return min(names, key=lambda name: (name != "val_loss", preference(name)), default=None)
