import pytest
import tokenizers
import transformers

from trainer.serving.text import Detokenizer


@pytest.mark.parametrize(("continues_text", "text"), [(False, "a é  b"), (True, " a é  b")])
def test_sentencepiece_keeps_its_spaces_across_pieces(continues_text, text):
    pieces = ["▁a", "</s>", "▁", "<0xC3>", "<0xA9>", "▁b", "a"]
    numbers = {piece: number for number, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, [], byte_fallback=True))
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    detokenizer = Detokenizer(tokenizer, {1}, continues_text)
    assert "".join(map(detokenizer.add, [0, 1, 2, 3, 4, 2, 5])) == text
