"""Conversations, label masks, documents in token files, and text that spells a special token."""

import json
import struct

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers

from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError
from tests.utils.sources import BOS, EOS, TEXT, loader, read
from tests.utils.test_helpers import tiny_config, train, write_documents

PLAIN = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n\n{{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n\n{% endif %}"
)
# As Qwen3's, it drops the thoughts of earlier turns, so that a conversation's start is not written as in the whole.
THINKING = (
    "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' and loop.last %}(hm){% endif %}"
    "{% generation %}{{ (m.content or '').split('|')[-1] }}{% endgeneration %}"
    "{% if m.tool_calls is defined %}{{ m.tool_calls | tojson }}{% endif %}</s> {% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)
CHAT = {"use_sft": True, "sft_train_on_completion_only": True, "max_target_length": 256, "enable_data_shuffling": False}


def turns(*contents):
    return [{"role": ("user", "assistant")[number % 2], "content": x} for number, x in enumerate(contents)]


def written(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def shown(settings):
    """Each document as bytes, with its targets in braces."""
    ((batch, _),) = read(loader(1, **CHAT | settings))
    found, names = [], {BOS: b"<s>", EOS: b"</s>"}
    for segment in range(1, batch.segments.max() + 1):
        own = batch.segments == segment
        first = batch.inputs[own][0]
        pairs = [(first, False), *zip(batch.targets[own], batch.loss_mask[own], strict=True)]
        marked = ((b"{%s}" if counted else b"%s") % names.get(id, bytes([id % 256])) for id, counted in pairs)
        found.append(b"".join(marked).replace(b"}{", b"").decode())
    return found


def test_the_targets_are_the_assistants_turns_with_their_end_and_without_their_header(tmp_path):
    system = [{"role": "system", "content": "ok"}]
    rows = {"messages": system + turns("ok", " ok ", "é?", "")}, {"text": "web"}, {"prompt": "a", "completion": "b"}
    settings = {"grain_train_files": written(tmp_path / "a", *rows), "chat_template": PLAIN}
    assert shown(settings) == [
        "<s>[system]\n\nok</s>\n[user]\n\nok</s>\n[assistant]\n\n{ok</s>}\n[user]\n\né?</s>\n[assistant]\n\n{</s>}\n",
        "<s>{web</s>}",
        "<s>[user]\n\na</s>\n[assistant]\n\n{b</s>}\n",
    ]
    everything = shown(settings | {"sft_train_on_completion_only": False})
    assert everything[2] == "<s>{[user]\n\na</s>\n[assistant]\n\nb</s>\n}"


def test_a_template_that_rewrites_earlier_turns_and_calls_tools_from_parquet(tmp_path):
    messages = turns("a", "why|b", "c", None, "d", "e")
    messages[3]["tool_calls"] = ["<f>"]
    pyarrow.parquet.write_table(pyarrow.table({"id": [1, 2], "messages": [messages, None]}), tmp_path / "a")
    (tmp_path / "t.JSON").write_text(json.dumps({"chat_template": THINKING}))
    settings = {"grain_train_files": tmp_path / "a", "grain_file_type": "parquet", "train_data_columns": "['messages']"}
    assert shown(settings | {"chat_template_path": tmp_path / "t.JSON"}) == [
        '[user]a</s> [assistant]{b</s>} [user]c</s> [assistant]{["<f>"]</s>} [user]d</s> [assistant]{(hm)e</s>} '
    ]


@pytest.fixture
def folder(tmp_path):
    """A tokenizer of words, with a chat template."""
    words = ["?", "<s>", "</s>", "user", "assistant", "hi", "there", "<", "s", ">"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "{% for m in messages %}{{ bos_token }}{{ m.role }} {{ m.content }}{{ eos_token }}{% endfor %}"
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    return {"tokenizer_type": "huggingface", "tokenizer_path": tmp_path}


def test_a_run_on_conversations_and_text_counts_only_targets(folder, tmp_path):
    chat = written(tmp_path / "chat", *[{"messages": turns("hi", "hi there")}] * 4)
    files = f"{chat},1;{write_documents(tmp_path / 'web', ['there there'] * 4)},1"
    settings = TEXT | CHAT | folder | {"grain_train_files": files, "split_special_tokens": True}
    ((batch, _),) = read(loader(1, **settings))
    assert batch.inputs[batch.padding_mask].tolist()[:11] in (
        [1, 3, 5, 2, 1, 4, 5, 6, 1, 6, 6],
        [1, 6, 6, 1, 3, 5, 2, 1, 4, 5, 6],
    )
    (record,) = train(tmp_path / "run", **settings | {"max_target_length": 64}, steps=1, base_num_decoder_layers=1)
    assert (record["learning/total_weights"], record[f"data/{chat}/tokens"]) == (4 * 3 + 4 * 3, 4 * 8)


def test_text_that_spells_a_special_token_is_what_the_key_says(folder):
    def ids(**settings):
        return Tokenizer(tiny_config(**settings, add_bos=False, add_eos=False)).documents(["hi<s>"])[0].tolist()

    assert ids(**folder) == ids(**folder, split_special_tokens=False) == [5, 1]
    assert ids(**folder, split_special_tokens=True) == [5, 7, 8, 9]
    assert ids(tokenizer_type="bytes") == ids(tokenizer_type="bytes", split_special_tokens=True) == [*b"hi<s>"]
    assert ids(tokenizer_type="bytes", split_special_tokens=False) == [*b"hi", BOS]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"messages": [{"who": "human", "value": "a"}]}, {}, "line 1, has no list of messages"),
        ({"messages": [{"role": "guide", "content": "a"}]}, {}, "document 1: .* no target.* roles are guide"),
        ({"prompt": "a", "completion": None}, {}, "a null for its other half"),
        ({"question": "a"}, {}, "no field 'messages'"),
        (None, {"use_sft": False}, "Conversations need use_sft=true"),
        (None, {"chat_template": ""}, "this tokenizer has no chat template"),
        (None, {"chat_template": "{% for %}"}, "not a valid Jinja template"),
        (None, {"chat_template": "hello"}, "leaves messages out"),
        (None, {"chat_template": "{{ messages.__class__.__name__ }}"}, "unsafe"),
        (
            None,
            {"chat_template": PLAIN + "{{ raise_exception('No') if messages[0].content == 'a' }}"},
            "chat_template: No",
        ),
        (None, {"grain_file_type": "text"}, "use_sft=true needs records"),
    ],
)
def test_what_is_wrong_with_conversations_is_named(row, settings, message, tmp_path):
    files = {"grain_train_files": written(tmp_path / "a", row or {"messages": turns("a", "b")}), "chat_template": PLAIN}
    with pytest.raises(InputError, match=message):
        shown(files | settings)


def rows_of(path, **settings):
    data = {"dataset_type": "olmo_grain", "olmo_train_files": path, "enable_data_shuffling": False}
    return read(loader(2, **data, max_target_length=6, **settings))[0][0]


def test_token_files_keep_attention_inside_documents_and_take_label_masks(tmp_path):
    np.array([5, 9, 6, 7, 9, 8, 9, 9, 1, 2, 3, 9], "<u2").tofile(tmp_path / "ids")
    np.array([1, 0, 0, 1, 1, 1, 0, 1, 1, 1, 0, 1], bool).tofile(tmp_path / "mask")
    plain = rows_of(tmp_path / "ids")
    batch = rows_of(
        tmp_path / "ids", olmo_document_attention=True, eos_token_id=9, olmo_label_mask_files=tmp_path / "mask"
    )
    assert (batch.inputs.tolist(), batch.targets.tolist()) == (plain.inputs.tolist(), plain.targets.tolist())
    assert batch.segments.tolist() == [[1, 1, 2, 2, 2, 3], [1, 2, 3, 3, 3, 3]]
    assert batch.positions.tolist() == [[0, 1, 0, 1, 2, 0], [0, 0, 0, 1, 2, 3]]
    assert batch.loss_mask.tolist() == [[0, 0, 1, 1, 1, 0], [1, 1, 1, 0, 1, 0]] and batch.share.tolist() == [3, 4]
    for content, message in ((b"\1" * 11, "11 entries, and .* 12 tokens"), (b"\2" * 12, "more than 0 and 1")):
        (tmp_path / "mask").write_bytes(content)
        with pytest.raises(InputError, match=message):
            rows_of(tmp_path / "ids", olmo_label_mask_files=tmp_path / "mask")
    with pytest.raises(InputError, match="needs eos_token_id"):
        rows_of(tmp_path / "ids", olmo_document_attention=True)


@pytest.mark.parametrize(("magic", "version", "kind"), [(20240520, 1, "H"), (20240801, 7, "I")])
def test_the_shards_of_llm_c_are_read_without_their_header(magic, version, kind, tmp_path):
    content = struct.pack(f"<256i12{kind}", magic, version, 12, *[0] * 253, *range(100, 112))
    (tmp_path / "a.bin").write_bytes(content)
    assert rows_of(tmp_path / "a.bin").inputs.ravel().tolist() == list(range(100, 112))
    (tmp_path / "a.bin").write_bytes(content[:-4])
    with pytest.raises(InputError, match="its header lists"):
        rows_of(tmp_path / "a.bin")
