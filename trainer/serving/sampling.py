"""Picks one row's next token, so that neither its neighbours nor its padding can change the choice."""

from typing import Any

import torch
import transformers

from .generation import Generation

# Dividing by less could overflow, and the result would be the likeliest token anyway.
GREEDY_BELOW = 1e-5


class Sampler:
    def __init__(self, generation: Generation, defaults: Any, device: torch.device) -> None:
        """`defaults` is the base's generation config. Its rules apply, but not its sampling settings."""
        self._generation, self._rules = generation, _rules(defaults, generation, device)
        self._random = torch.Generator(device)
        if generation.parameters.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(generation.parameters.seed)

    def pick(self, ids: Any, scores: Any) -> torch.Tensor:
        """Choose a token, given a batch of one: the row's tokens without padding, and its logits."""
        asked = self._generation.parameters
        for rule in self._rules:
            scores = rule(ids, scores)
        if asked.frequency_penalty or asked.presence_penalty:
            counts = torch.bincount(ids[0, len(self._generation.prompt) :], minlength=scores.shape[1])
            scores = scores - asked.frequency_penalty * counts - asked.presence_penalty * (counts > 0)
        if asked.temperature >= GREEDY_BELOW:
            scores = scores / asked.temperature
            if asked.top_p < 1:
                scores = transformers.TopPLogitsWarper(asked.top_p)(ids, scores)
            # The Gumbel-max trick. On a NaN, `multinomial` would make the card unusable for this process.
            scores = scores - torch.empty_like(scores).exponential_(generator=self._random).log()
        return torch.argmax(scores)


def _rules(defaults: Any, generation: Generation, device: torch.device) -> list[Any]:
    """List the logits processors that a greedy `generate` would take from the config, in its order."""
    rules: list[Any] = []
    start, stops = len(generation.prompt), generation.stop_ids
    if defaults.sequence_bias:
        rules.append(transformers.SequenceBiasLogitsProcessor(defaults.sequence_bias))
    if defaults.repetition_penalty not in (None, 1):
        rules.append(transformers.RepetitionPenaltyLogitsProcessor(float(defaults.repetition_penalty)))
    if defaults.no_repeat_ngram_size:
        rules.append(transformers.NoRepeatNGramLogitsProcessor(defaults.no_repeat_ngram_size))
    if defaults.bad_words_ids:
        rules.append(transformers.NoBadWordsLogitsProcessor(defaults.bad_words_ids, stops))
    if shortest := start + defaults.min_new_tokens if defaults.min_new_tokens else defaults.min_length:
        rules.append(transformers.MinLengthLogitsProcessor(shortest, stops, str(device)))
    if defaults.suppress_tokens:
        rules.append(transformers.SuppressTokensLogitsProcessor(defaults.suppress_tokens, str(device)))
    if first := defaults.begin_suppress_tokens:
        rules.append(transformers.SuppressTokensAtBeginLogitsProcessor(first, start, str(device)))
    return rules
