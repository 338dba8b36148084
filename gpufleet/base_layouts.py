"""What a base model's weights take on a card, in MiB, when they are streamed or sharded."""

from gpufleet.trainer_config import Answer


def streamed_mb(answer: Answer) -> float:
    """Return the least: the small weights, the weight in use and the next. More room holds more of them."""
    return answer.unstreamed_mb + answer.window_mb


def sharded_mb(answer: Answer, ranks: int) -> float:
    """Return a rank's shard, the head, and the block in use with the next, which arrives in a buffer."""
    return answer.weights_mb / ranks + answer.head_mb + 2 * answer.block_mb
