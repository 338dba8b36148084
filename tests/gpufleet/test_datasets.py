import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpufleet.datasets import Example, read_examples
from gpufleet.errors import InvalidInput

ROWS = [
    {"question": 'What is "2, plus; 2"?', "answer": "Four.\nCertainly."},
    {"question": "Où est la café?", "answer": "Là 👩‍💻"},
]


def chat(*turns):
    return Example(turns=tuple({"role": role, "content": text} for role, text in turns))


CLEAN = [chat(("user", row["question"]), ("assistant", row["answer"])) for row in ROWS]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(rows):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    return data.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, *how):
        (tmp_path / "upload").write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_examples(tmp_path / "upload", *how))

    return read


TEXTS = {
    "jsonl": jsonl(ROWS),
    "blank lines": jsonl(ROWS).replace("}\n", "}\n\n"),
    "array": json.dumps(ROWS),
    "pretty array": json.dumps(ROWS, indent=2),
    "wrapped array": json.dumps({"data": ROWS}, indent=1),
    "pretty objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "capitals and extras": jsonl({"ID": 1, "Question": r["question"], "ANSWER": r["answer"]} for r in ROWS),
    "csv": table(ROWS),
    "semicolons": "sep=;\n" + table(ROWS, delimiter=";"),
    "tabs": table(ROWS, delimiter="\t"),
    "title": "My questions, v2\n\n" + table(ROWS).replace("question,answer", "Question,Answer") + ",\n",
}
SAVED = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", TEXTS)
def test_a_file_as_people_save_it_gives_the_clean_examples(read, form, saved):
    assert read(SAVED[saved](TEXTS[form])) == CLEAN


@pytest.mark.parametrize("write", [jsonl, parquet])
@pytest.mark.parametrize(
    ("row", "example"),
    [
        ({"text": "abc"}, Example("abc")),
        ({"prompt": "2+2=", "completion": " 4"}, Example(" 4", "2+2=")),
        (
            {"instruction": "Add", "input": "2, 2", "output": "4", "text": "x"},
            chat(("user", "Add\n\n2, 2"), ("assistant", "4")),
        ),
        ({"instruction": "Hi", "input": None, "output": 4}, chat(("user", "Hi"), ("assistant", "4"))),
        ({"messages": [{"role": "User", "content": [{"type": "text", "text": "Hi"}]}]}, chat(("user", "Hi"))),
        (
            {
                "system": "S",
                "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}],
            },
            chat(("system", "S"), ("user", "Q"), ("assistant", "A")),
        ),
    ],
)
def test_each_shape_is_understood(read, write, row, example):
    assert read(write([row])) == [example]


def test_named_columns_are_read_and_no_others(read):
    rows = [{"My Q": row["question"], "text": "decoy", "a": row["answer"]} for row in ROWS]
    for write in (jsonl, table, parquet):
        assert read(write(rows), "auto", {"question": "my q", "answer": "A"}) == CLEAN


def test_plain_text_gives_paragraphs_or_else_lines(read):
    assert read("One, two.\nThree.\n\n\nFour.\n") == [Example("One, two.\nThree."), Example("Four.")]
    assert read("One.\nTwo.\n") == [Example("One."), Example("Two.")]
    assert read("a,b\n1,2\n", "text") == [Example("a,b"), Example("1,2")]
    assert read("text\nOne, two.\n") == [Example("One, two.")]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"text": "a"}\n{"text": \n\n{"txt": "x"}\n', ["line 2: is not JSON", "line 4: needs text"]),
        ("// exported\n" + json.dumps(ROWS, indent=1), ["line 1: is not JSON"]),
        ('My data\n{"text": "a"}\n', ["line 1: is not JSON"]),
        ('[\n{"text": "a"},\n{"text": null}\n]', ["line 3 (item 2): text must be text"]),
        ('[{"text": "a"},\n{"text" "b"}]', ["line 2: is not JSON"]),
        ('[{"text": "a"},\n', ["cut short"]),
        ('{"train": [{"text": "a"}], "test": []}', ["more follows"]),
        (
            'question,answer\n"two\nlines",a\nq,a,extra\nshort\n',
            ["line 4: has 3 cells", "line 5: has 1 cells"],
        ),
        ('question,answer\nq,"never closed\n', ["line 2: is not valid CSV"]),
        ("frage;antwort\nq;a\n", ["'frage', 'antwort'", "adapter.columns"]),
        ("question,answer\nq,café\n".encode("cp1252"), ["line 2: is not UTF-8"]),
        ('{"messages": [{"role": "narrator", "content": "x"}]}', ["role 'narrator'"]),
        (parquet(ROWS)[:-20], ["not whole Parquet"]),
        (gzip.compress(jsonl(ROWS).encode())[:-20], ["cut short"]),
        (b"PK\x03\x04", ["workbook"]),
        (b"\x89PNG\r\n\x1a\n\0\0\0", ["not text"]),
        ("", ["no examples"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_bad_file_is_refused_with_where_and_why(read, content, words):
    with pytest.raises(InvalidInput) as refusal:
        read(content)
    assert [word for word in words if word not in str(refusal.value)] == []


@pytest.mark.parametrize("write", [jsonl, json.dumps, table, lambda rows: "a paragraph\n\n" * len(rows)])
def test_memory_does_not_grow_with_the_file(tmp_path, write):
    def peak(count):
        (tmp_path / "data").write_text(write([{"question": "q" * 500, "answer": "a" * 500}] * count))
        tracemalloc.start()
        assert sum(1 for _ in read_examples(tmp_path / "data")) == count
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(15_000) < peak(1500) + 2**20


SEEDED = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])


@SEEDED
@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff\x1a"), min_size=1), min_size=1)
)
def test_any_text_comes_back_as_it_was_written(read, texts):
    rows = [{"prompt": "p", "completion": text} for text in texts]
    for write in (jsonl, json.dumps, table):
        assert [example.text for example in read(write(rows))] == texts


@SEEDED
@given(st.sampled_from([*(text.encode() for text in TEXTS.values()), parquet(ROWS)]), st.data())
def test_any_damage_gives_examples_or_a_clear_refusal(read, content, data):
    at = data.draw(st.integers(0, len(content)))
    try:
        assert read(
            content[:at] + data.draw(st.binary(max_size=4)) + content[at + data.draw(st.integers(0, 9)) :]
        )
    except InvalidInput as refusal:
        assert ";" in str(refusal)
