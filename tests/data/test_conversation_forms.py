"""A conversation in any of its usual forms, from any format, reaches the chat template as the clean record does."""

import gzip
import io
import json
from datetime import datetime

import pyarrow
import pyarrow.json
import pyarrow.parquet
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

from maxtext.checkpoint import migrations
from maxtext.data.chat.targets import Template
from maxtext.data.readers import json_array
from maxtext.data.readers.conversations import StoredConversation
from maxtext.data.readers.corpus import open_corpus
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError
from tests.utils.formats import example
from tests.utils.sources import TEXT
from tests.utils.test_helpers import tiny_config


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def function(name, required, **kinds):
    properties = {key: {"type": kind} for key, kind in kinds.items()}
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"name": name, "description": "Looks up.", "parameters": parameters}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def with_call(declared, arguments):
    calling = says("assistant", "", tool_calls=[call(declared["name"], arguments)])
    messages = [says("user", "Où?"), calling, says("tool", '{"m": 4}'), says("assistant", "Four.")]
    return {"messages": messages, "tools": [{"type": "function", "function": declared}]}


def chat(*messages):
    return {"messages": list(messages), "tools": None}


TIDE = function("tide", ["port"], port="string", days="number")
RAIN = function("rain", ["city"], city="string", days="number", since="string")
SYSTEM, ASKED, ANSWER = says("system", "Be brief."), says("user", "Tide?\nBrest"), says("assistant", "High.")
CALLING = with_call(TIDE, {"port": "Brest", "days": 2})
CLEAN = [CALLING, with_call(RAIN, {"city": "Oslo", "days": 0.5, "since": "2025-01-31"}), chat(SYSTEM, ASKED, ANSWER)]


def lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def texts(tmp_path, path, **settings):
    config = tiny_config(**TEXT | {"grain_train_files": path, "use_sft": True, "data_cache_dir": tmp_path} | settings)
    documents = open_corpus(config, "train", str(path)).documents
    found = [documents[number] for number in range(len(documents))]
    return [x.as_json if isinstance(x, StoredConversation) else x for x in found]


def dumped(rows):
    """As text, since the order of keys and the types of numbers reach the tokens."""
    return [json.dumps(row, ensure_ascii=False) for row in rows]


def sharegpt(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


def parts(*pieces):
    return [{"type": "text", "text": piece} for piece in pieces]


def test_each_form_gives_the_clean_record(tmp_path):
    question, _, result, answer = CALLING["messages"]
    text = {"arguments": '{"port": "Brest", "days": 2}', "name": "tide"}
    as_api = says("assistant", None, tool_calls=[{"function": text, "type": "function"}], refusal=None, audio=None)
    as_legacy = [question, {"role": "assistant", "function_call": text}, says("function", {"m": 4}), answer]
    spoken = ("human", "Où?"), ("function_call", json.dumps(text)), ("observation", '{"m": 4}'), ("GPT", "Four.")
    plain, context = chat(SYSTEM, ASKED, ANSWER), chat(ASKED, ANSWER | {"weight": 0}, ASKED, ANSWER)
    thought = ANSWER | {"thinking": "Hm.", "reasoning_content": "Hm."}
    null = with_call(TIDE, {"days": None, "port": "Brest", "height": 2.0})
    cases = [
        (CALLING | {"messages": [question, as_api, result | {"content": parts('{"m": ', "4}")}, answer]}, CALLING),
        ({"messages": as_legacy, "functions": [TIDE]}, CALLING),
        ({"conversations": sharegpt(*spoken), "tools": json.dumps([TIDE]), "system": ""}, CALLING),
        (chat(says("developer", "Be brief."), says("User", parts("Tide?\n", "Brest")), ANSWER | {"weight": 1}), plain),
        (chat(SYSTEM, ASKED, says("ASSISTANT", None, refusal="High.")) | {"system": "Be brief."}, plain),
        ({"system": "Be brief.", "messages": json.dumps([ASKED, ANSWER]), "images": []}, plain),
        ({"system": "Be brief.", "instruction": "Tide?", "input": "Brest", "output": "High.", "text": "##"}, plain),
        (
            {"instruction": "Tide?\nBrest", "input": "", "output": "High.", "history": [["Tide?\nBrest", "High."]]},
            chat(ASKED, ANSWER, ASKED, ANSWER),
        ),
        (chat(ASKED | {"weight": 0}, ANSWER | {"weight": 0.0}, ASKED, ANSWER), context),
        (chat(ASKED, ANSWER | {"weight": "0"}, ASKED, ANSWER), context),
        ({"prompt": [ASKED, ANSWER, ASKED], "completion": [ANSWER]}, context),
        (chat(ASKED, ANSWER | {"thinking": "Hm."}), chat(ASKED, thought)),
        (chat(ASKED, ANSWER | {"reasoning_content": "Hm.", "reasoning": None}), chat(ASKED, thought)),
        (chat(ASKED, ANSWER | {"thinking": parts("Hm", ".")}), chat(ASKED, thought)),
        (chat(ASKED, says("assistant", [{"type": "thinking", "text": "Hm."}, *parts("High.")])), chat(ASKED, thought)),
        (null, null),
    ]
    given, clean = zip(*cases, strict=True)
    assert texts(tmp_path, lines(tmp_path / "a", given)) == dumped(clean)
    (found,) = texts(tmp_path, lines(tmp_path / "b", [chat(ASKED, ANSWER | {"reasoning": "Hm."})]))
    assert json.loads(found)["messages"][1] == thought | {"reasoning": "Hm."}


@pytest.mark.parametrize(
    ("written", "wanted"), [("'' + arguments", '{"port":"Brest"}'), ("arguments | tojson", '{"port": "Brest"}')]
)
def test_arguments_in_text_reach_a_template_that_takes_text_as_they_are_spelled(written, wanted, tmp_path):
    calls = "{% for c in m.tool_calls %}{% set arguments = c.function.arguments %}{{ " + written + " }}{% endfor %}"
    source = "{% for m in messages %}{{ m.content }}" + calls + "</s>{% endfor %}"
    (stored,) = texts(tmp_path, lines(tmp_path / "a", [with_call(TIDE, '{"port":"Brest"}')]))
    config = tiny_config(tokenizer_type="bytes", chat_template=source)
    assert (
        Template(config, Tokenizer(config))
        .render(StoredConversation(stored), "")
        .text.startswith(f"Où?</s>{wanted}</s>")
    )


def test_nothing_that_a_format_adds_or_changes_is_read(tmp_path):
    import datasets

    def read(name, **settings):
        return texts(tmp_path, tmp_path / name, **settings)

    inferred = pyarrow.json.read_json(lines(tmp_path / "a.jsonl", CLEAN))  # The date becomes a time.
    rows = json.loads(json.dumps(CLEAN, sort_keys=True))
    rows[0]["messages"][0]["sent"] = datetime(2025, 1, 31, 9, 30)
    table = pyarrow.Table.from_pylist(CLEAN)
    as_json = datasets.Features({name: datasets.List(datasets.Json()) for name in ("messages", "tools")})
    tables = inferred, table, datasets.Dataset.from_list(CLEAN, features=as_json).data.table
    for number, each in enumerate(tables):
        pyarrow.parquet.write_table(each, tmp_path / f"{number}.parquet")
        assert read(f"{number}.parquet", grain_file_type="parquet") == dumped(CLEAN)
        datasets.Dataset(each).save_to_disk(tmp_path / str(number))
        config = tiny_config(dataset_type="hf", hf_path=tmp_path / str(number), tokenizer_type="bytes", use_sft=True)
        assert [x.as_json for x in open_corpus(config, "train", "").documents] == dumped(CLEAN)

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows[:1]), tmp_path / "sorted")
    assert read("sorted", grain_file_type="parquet") == dumped(CLEAN[:1])
    assert texts(tmp_path, lines(tmp_path / "filled", table.to_pylist()[1:])) == dumped(CLEAN[1:])

    writer = ArrayRecordWriter(str(tmp_path / "records"), "group_size:1")
    for row in CLEAN:
        writer.write(example(**{name: json.dumps(value) for name, value in row.items()}))
    writer.close()
    assert read("records", grain_file_type="arrayrecord") == dumped(CLEAN)

    array = ("\ufeff" + json.dumps(CLEAN, indent=2, ensure_ascii=False).replace("\n", "\r\n")).encode()
    (tmp_path / "a.json").write_bytes(array)
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(array))
    through_hf = {"dataset_type": "hf", "hf_path": "json", "hf_train_files": tmp_path / "a.json"}
    assert read("a.json") == read("a.json.gz") == read("a.json", **through_hf) == dumped(CLEAN)


@pytest.mark.parametrize("chunk", [3, 7, 2**20])
def test_the_records_of_an_array_are_found_wherever_a_read_ends(chunk, monkeypatch):
    monkeypatch.setattr(json_array, "CHUNK", chunk)
    content = ' [{"a": "é]\\"}"} ,\n 12345,\n{"b": [{}]}\n]\n'.encode()
    assert list(json_array.records(io.BytesIO(content), "f")) == [
        (2, '{"a": "é]\\"}"}'.encode(), "f, line 1, record 1,"),
        (21, b"12345", "f, line 2, record 2,"),
        (28, b'{"b": [{}]}', "f, line 3, record 3,"),
    ]
    for broken, line in ((content[:-3], 3), (content[:-6], 3), (content + b"[]", 5), (b'[{}\n{"a": 1}]', 2)):
        with pytest.raises(InputError, match=f"f, line {line}, is not valid JSON"):
            list(json_array.records(io.BytesIO(broken), "f"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat(says("user", [*parts("a"), {"type": "image_url", "image_url": {}}]), ANSWER), "type 'image_url'"),
        (chat(ASKED, says("tool", [{"type": "image"}]), ANSWER), "type 'image'"),
        (chat(ASKED, says("assistant", None, audio={"id": "a"})), "field 'audio'"),
        ({"conversations": sharegpt(("human", "<image>"), ("gpt", "A cat.")), "image": "a.png"}, "field 'image'"),
        ({"conversations": sharegpt(("Alice", "a"), ("gpt", "b"))}, "a message from 'alice'"),
        (with_call(TIDE, '{"port": '), "call of tide whose arguments are no JSON object"),
        (chat(ASKED, says("assistant", None, tool_calls=[{"type": "custom", "custom": {}}])), "custom tool"),
        (chat(ASKED, says("asistant", "High.")), "the role 'asistant'"),
        (chat(ASKED, ANSWER | {"weight": 0.5}), "the weight"),
        (chat(ASKED, says("assistant", None)), "has no content"),
        (chat(SYSTEM, ASKED, ANSWER) | {"system": "Other."}, "says something else"),
        ({"instruction": "a", "output": "b", "history": ["cd"]}, "history"),
    ],
)
def test_what_cannot_be_trained_on_is_a_bad_record(row, message, tmp_path):
    path = lines(tmp_path / "a", [CALLING, row])
    with pytest.raises(InputError, match=f"line 2, .*{message}"):
        texts(tmp_path, path)
    assert texts(tmp_path, path, max_bad_records=1) == dumped([CALLING])


def test_a_run_that_began_under_version_1_reads_its_records_as_they_are(tmp_path):
    row = with_call(TIDE, '{"port":"Brest"}')
    path = lines(tmp_path / "a", [row | {"system": "Unread."}, {"instruction": "a", "output": "b", "text": "ab"}])
    assert texts(tmp_path, path) != texts(tmp_path, path, chat_version=1) == [*dumped([row]), "ab"]

    config = tiny_config(**TEXT, grain_train_files=path, use_sft=True)
    for identity, kept in (
        ({"the chat template, or sft_train_on_completion_only": "0"}, {"chat_version": 1}),
        ({}, {}),
    ):
        assert (
            migrations.preserved_settings(config, config.model_copy(update=migrations.format_2_defaults(identity, {})))
            == kept
        )
