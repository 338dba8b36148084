"""From a job's files to its samples: what is learned, what is counted, and what is refused."""

import json
import math
import random
import subprocess
import sys

import pytest
import tokenizers
import transformers

from gpufleet.datasets import Example
from gpufleet.schemas import DataPreview
from tests.support.training import CPU, train
from tests.trainer.adapters.vendors import (
    EVERYDAY,
    FOLDER,
    WITH_TOOLS,
    encoded,
    encoder_for,
    source_of,
    spans,
)
from trainer.adapters import use
from trainer.adapters.base import load_base, load_outline
from trainer.adapters.data import Data
from trainer.adapters.screening import passes_screening
from trainer.adapters.template import Unfit
from trainer.adapters.tokens import Encoder
from trainer.errors import TrainingError
from trainer.selftest.models import CHAT_TEMPLATE

STRICT_TEMPLATE = (
    "{% if messages[0].role != 'user' %}{{ raise_exception('user first') }}{% endif %}" + CHAT_TEMPLATE
)


def chat(*turns):
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def marked(encoder, row):
    """Each sample's text, with what is learned in brackets."""
    samples = encoded(encoder, row)
    return ["".join(f"[{text}]" if learned else text for text, learned in parts) for parts in samples]


def write(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def numbered(name, count):
    return [{"text": f"{name}{number}"} for number in range(count)]


@pytest.fixture
def encoder(job, tiny):
    def make(template):
        base = load_outline(job(base_model=tiny(chat_template=template)).config.settings)
        return Encoder(base.model, base.tokenizer, 512)

    return make


@pytest.fixture
def data(job):
    """Gives a job's data, and the texts of its training and its validation samples."""

    def make(**settings):
        config = job(**settings).config
        base = load_outline(config.settings)
        made = Data.of(config, base)
        samples = [made.sample(number) for number in range(made.examples)], made.held_out()
        return made, *(
            [base.tokenizer.decode(one.ids).removesuffix("</s>") for one in part] for part in samples
        )

    return make


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHAT_TEMPLATE, "<system>S</s><user>hi</s><assistant>[hi</s>]<user>Q</s><assistant>[B</s>]"),
        (STRICT_TEMPLATE, "<user>S\n\nhi</s><assistant>[hi</s>]<user>Q</s><assistant>[B</s>]"),
        (None, "S\nhi\n[hi</s>]\nQ\n[B</s>]"),
    ],
)
def test_every_assistant_turn_is_learned_and_nothing_else(encoder, template, expected):
    row = chat(
        ("system", "S"), ("user", "hi"), ("assistant", "hi"), ("user", "Q"), ("assistant", "B"), ("user", "?")
    )
    assert marked(encoder(template), row) == [expected]
    assert marked(encoder(template), {"prompt": "2+2 =", "completion": " 4"}) == ["2+2 =[ 4</s>]"]


def test_a_block_that_the_prompt_opens_is_closed_before_the_answer(encoder):
    opens = CHAT_TEMPLATE.replace("<assistant>{% endif %}", "<assistant><thought>{% endif %}")
    assert marked(encoder(opens), chat(("user", "Q"), ("assistant", "a"))) == [
        "<user>Q</s><assistant><thought>[</thought>\n\na</s>]"
    ]


def test_a_template_with_no_stop_token_gets_one_and_says_so(encoder):
    bare = encoder(CHAT_TEMPLATE.replace("</s>", "<end>\n"))
    row = chat(("user", "Q"), ("assistant", "A"))
    assert marked(bare, row) == ["<user>Q<end>\n<assistant>[A<end></s>]"]
    assert "</s> is added" in bare.encode(Example(turns=tuple(row["messages"]))).notes[0]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "word"}, "<s>[word</s>]"),
        ({"text": "<s>word</s>\n"}, "<s>[word</s>]"),
        ({"prompt": "<s>a", "completion": "b</s>"}, "<s>a[b</s>]"),
        (chat(("user", "<s>Q"), ("assistant", "A</s>")), "<s> [INST] Q [/INST][ A</s>]"),
    ],
)
def test_special_tokens_that_a_row_brings_are_not_doubled(row, expected):
    assert marked(encoder_for("mistral")[0], row) == [expected]


@pytest.mark.parametrize(
    ("name", "row", "problem"),
    [
        ("smollm2", WITH_TOOLS["call"], "no place for; set adapter.chat_template"),
        ("smollm2", chat(("user", "Q"), ("assistant", "A<|im_end|>B")), "stop token <|im_end|> inside"),
        ("deepseek_r1_distill", chat(("user", "Q"), ("assistant", "Hm.</think>A")), "cuts or rewrites"),
        (
            "qwen3",
            EVERYDAY["reasoning"] | {"chat_template_kwargs": {"enable_thinking": False}},
            "thinking off",
        ),
        ("qwen3", EVERYDAY["plain"] | {"chat_template_kwargs": {"tokenize": True}}, "has tokenize in"),
        ("qwen3", EVERYDAY["plain"] | {"chat_template_kwargs": {"return_dict": 1}}, "has return_dict in"),
    ],
)
def test_a_row_that_no_rendering_can_teach_names_its_problem(name, row, problem):
    with pytest.raises(Unfit) as raised:
        encoded(encoder_for(name)[0], row)
    assert problem in str(raised.value)


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "glm4_7", "smollm2"])
def test_reasoning_in_tags_and_in_a_field_train_alike(name):
    inline = chat(("user", "Question one?"), ("assistant", "<think>\nThought one.\n</think>\n\nAnswer one."))
    assert marked(encoder_for(name)[0], inline) == marked(encoder_for(name)[0], EVERYDAY["reasoning"])


@pytest.mark.parametrize("name", ["qwen3_5_think", "mistral", "idefics2", "gemma3"])
def test_a_prompt_has_the_tokens_of_inference_though_they_would_merge_with_the_answer(name):
    """The tokenizer is of SentencePiece's kind, and has merges across spaces and line breaks."""
    chance = random.Random(0)

    def words():
        return (
            "".join(chance.choices(["a", "b", "ab", " ", "\n", ":", "]", "é"], k=chance.randrange(1, 9)))
            + "a"
        )

    rows = [
        chat(("user", words()), ("assistant", words()), ("user", words()), ("assistant", words()))
        for _ in range(60)
    ]
    bytewise, stops = encoder_for(name)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    texts = ["".join(text for text, _ in parts) for row in rows for parts in encoded(bytewise, row)]
    pieces = [piece for text in texts for piece in text.replace("<s>", stops[0]).split(stops[0])]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=200, special_tokens=["<s>", *stops], show_progress=False
    )
    backend.train_from_iterator(pieces, trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = source_of(name)
    model = type(
        "Model", (), {"config": transformers.GenerationConfig(eos_token_id=backend.token_to_id(stops[0]))}
    )
    merging = Encoder(model, tokenizer, 512)
    for row in rows:
        assert spans(merging, row) == spans(bytewise, row)
        first = merging.encode(Example(turns=tuple(row["messages"]))).samples[0]
        asked = merging.prompt_ids(row["messages"][0]["content"], as_chat=True)
        assert first.ids[: first.mask.argmax()].tolist() == asked


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, STRICT_TEMPLATE, None])
def test_awkward_rows_are_trained_on_or_skipped_and_counted(job, tiny, tmp_path, template):
    odd = write(
        tmp_path / "odd.jsonl",
        {"text": "long " * 200_000},
        {"question": "cut before its answer " * 20, "answer": "never reached"},
        chat(("assistant", "I speak first")),
        chat(("user", "nobody answers")),
        {"question": "blank?", "answer": " "},
        {"text": "x", "source": "web"},
        {"prompt": "p", "completion": "a bad answer", "label": False},
    )
    done = train(job(base_model=tiny(chat_template=template), dataset=odd, max_length=64))
    assert [done.summary[f"examples{kind}"] for kind in ("", "_cut", "_skipped")] == [3, 1, 4]
    assert all(map(math.isfinite, done.series("loss")))
    for remark in (
        "(line 2): it has no answer within 64",
        "(line 7): it has label false",
        "not used: source",
    ):
        assert remark in done.log and remark in " ".join(done.summary["data_remarks"])


def test_a_few_unfit_rows_are_counted_and_more_refuse_the_data(data, tmp_path):
    few, *_ = data(dataset=write(tmp_path / "few.jsonl", *numbered("a", 19), WITH_TOOLS["call"]))
    assert [(one.kind, one.places) for one in few.remarks] == [("unfit", ["line 20"])]
    with pytest.raises(TrainingError, match=r"many.jsonl: line 18: has tools.*chat_template.*3 of 20 rows"):
        data(dataset=write(tmp_path / "many.jsonl", *numbered("a", 17), *[WITH_TOOLS["call"]] * 3))


def test_the_examples_of_one_chat_are_held_out_together(data, tmp_path):
    rows = [
        chat(
            *(
                turn
                for round in range(3)
                for turn in [("user", f"chat {n}."), ("assistant", f"answer {round}")]
            )
        )
        for n in range(20)
    ]
    _, training, held_out = data(
        dataset=write(tmp_path / "chats.jsonl", *rows),
        chat_template=str(FOLDER / "qwen3.jinja"),
        validation=7,
    )
    chats = [{text.partition(".")[0] for text in texts} for texts in (training, held_out)]
    assert (len(training), len(held_out), len(chats[1])) == (51, 9, 3) and chats[0].isdisjoint(chats[1])


def test_several_data_sets_train_together_and_eval_dataset_holds_nothing_out(data, tmp_path):
    (tmp_path / "b.csv").write_text("Text\nb0\nb1\n")
    both = [write(tmp_path / "a.jsonl", *numbered("a", 30)), str(tmp_path / "b.csv")]
    _, training, held_out = data(dataset=both, eval_dataset=write(tmp_path / "v.jsonl", *numbered("v", 2)))
    assert (training, held_out) == ([*(f"a{n}" for n in range(30)), "b0", "b1"], ["v0", "v1"])


@pytest.mark.parametrize(
    ("settings", "training", "held_out"),
    [
        ({"split": "train_sft", "eval_split": "test_sft[:1]"}, "s0 s1 s2 s3", "t0"),
        ({"split": "train_sft[-1:]+train_gen[:50%]"}, "s3 g0 g1", ""),
        ({"split": "train_gen[:3]", "eval_split": "train_gen[3:]"}, "g0 g1 g2", "g3"),
    ],
)
def test_split_names_the_rows_to_read(data, tmp_path, settings, training, held_out):
    for split, name in {"train_sft": "s", "train_gen": "g", "test_sft": "t"}.items():
        write(tmp_path / "set" / "data" / f"{split}-00000-of-00001-a1b2.jsonl", *numbered(name, 4))
    assert data(dataset=str(tmp_path / "set"), **settings)[1:] == (training.split(), held_out.split())
    with pytest.raises(TrainingError, match=r"adapter\.split: .* one of: test_sft, train_gen, train_sft"):
        data(dataset=str(tmp_path / "set"))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("{% for m in messages %}", "line 1 is not valid Jinja"),
        ('{"a": 1}', "holds no template"),
        (None, "can't read"),
    ],
)
def test_a_bad_template_file_is_refused(data, tmp_path, content, problem):
    if content:
        (tmp_path / "t.jinja").write_text(content)
    with pytest.raises(TrainingError, match=f"adapter.chat_template: .*{problem}"):
        data(chat_template=str(tmp_path / "t.jinja"))


def test_a_template_file_reads_alike_however_it_was_saved(data, tmp_path):
    source = source_of("smollm2")
    (tmp_path / "windows.jinja").write_bytes(source.replace("\n", "\r\n").encode("utf-16"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": source}))
    files = (FOLDER / "smollm2.jinja", tmp_path / "windows.jinja", tmp_path / "tokenizer_config.json")
    clean, *others = (data(chat_template=str(file))[1] for file in files)
    assert "<|im_start|>" in clean[0] and others == [clean, clean]


@pytest.mark.slow
def test_the_template_is_saved_with_the_adapter_and_used_by_try_merge_and_continue(
    job, tmp_path, monkeypatch
):
    own = CHAT_TEMPLATE.replace("<", "(").replace("(/s>", "</s>")
    (tmp_path / "own.jinja").write_text(own)
    done = train(job(chat_template=str(tmp_path / "own.jinja"), steps=1))
    further = train(job(config={"start_from": done.config.out}, steps=1))
    use.merge(done.config.out, tmp_path / "merged")
    for folder in (done.config.out, further.config.out, tmp_path / "merged"):
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == own
    asked, generate = [], transformers.LlamaForCausalLM.generate
    monkeypatch.setattr(
        transformers.LlamaForCausalLM,
        "generate",
        lambda model, **given: asked.append(given["input_ids"][0]) or generate(model, **given),
    )
    use.try_prompt(done.config.out, tmp_path, "Q", 2)
    assert load_base(done.config.settings, CPU).tokenizer.decode(asked[-1]) == "(user>Q</s>(assistant>"


def test_a_job_that_is_refused_before_the_weights_load_still_has_its_preview(job, tmp_path):
    rows = write(tmp_path / "3f9a", EVERYDAY["plain"], *[WITH_TOOLS["call"]] * 2)
    refused = job(dataset=rows, config={"preview": tmp_path / "p.json", "file_names": {rows: "calls.jsonl"}})
    assert not passes_screening(refused, load_outline(refused.config.settings))
    shown = DataPreview.model_validate_json((tmp_path / "p.json").read_bytes())
    assert refused.exit_code == 1 and shown.refusal in refused.log and "calls.jsonl: line 2" in shown.refusal
    assert [bool(one.problem) for one in shown.examples] == [False, True, True]


@pytest.mark.slow
def test_the_preview_command_prints_json_alone_and_needs_no_weights(tiny, tmp_path):
    (tmp_path / "model").mkdir()
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (tmp_path / "model" / file).symlink_to(f"{tiny()}/{file}")
    write(tmp_path / "rows.jsonl", EVERYDAY["plain"], WITH_TOOLS["call"], {"text": "not shown"})
    (tmp_path / "job.yaml").write_text("kind: adapter\nadapter: {base_model: model, dataset: rows.jsonl}")
    command = [sys.executable, "-m", "gpufleet", "train", tmp_path / "job.yaml", "--preview", "2", "--json"]
    first, second = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["examples"]
    assert (first["line"], first["problem"], second["line"], second["parts"]) == (1, None, 2, [])
    assert first["parts"] == [
        {"text": "<user>Question one?</s><assistant>", "learned": False},
        {"text": "Answer one.</s>", "learned": True},
    ]
    assert "adapter.chat_template" in second["problem"]
