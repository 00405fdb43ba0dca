"""After training on conversations, the export, `generate` and the harness use the run's template and stop tokens."""

import json
import shutil

import pytest
import tokenizers

from maxtext import export, generate
from maxtext.checkpoint import manifest, record, weights_source
from maxtext.convert.huggingface import config_json
from maxtext.convert.huggingface.tokenizer.export import exported
from maxtext.data import cursors
from maxtext.data.chat.targets import Template
from maxtext.data.chat.templates import template_of
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError
from maxtext.resume.saved_tokenizer import tokenizer_to_save
from maxtext.tools import sample
from tests.checkpoint.test_record import write_tokenizer
from tests.utils.test_helpers import tiny_config, train

EOS, TURN, CALL = 257, 258, 259
DEFAULT = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|turn|>{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)
FOR_TOOLS = DEFAULT.replace("<|turn|>", "{{ (m.tool_calls | tojson) + '<|call|>' if m.tool_calls else '<|turn|>' }}")
TOOL_FILE = "additional_chat_templates/tool_use.jinja"


def read(path):
    return json.loads(path.read_text())


def write_chat_tokenizer(folder, more=(), **settings):
    named = write_tokenizer(folder, more=more)
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"} | settings))
    return named


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A base model, whose vocabulary grows by the tokens that end turns under a template of the run's own."""
    folder = tmp_path_factory.mktemp("chat")
    write_chat_tokenizer(folder / "source", chat_template="the source's")
    fields = config_json.describe(tiny_config(base_num_decoder_layers=1, vocab_size=258)).fields
    (folder / "source/config.json").write_text(json.dumps(fields | {"pad_token_id": 3, "eos_token_id": EOS}))
    (folder / "source/generation_config.json").write_text(json.dumps({"eos_token_id": EOS, "top_k": 7}))
    grown = write_chat_tokenizer(folder / "grown", ["<|turn|>", "<|call|>"], chat_template="the source's")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "grown/tokenizer.json"))
    tokenizer.add_tokens(["abc"])  # Text that has it is now split otherwise.
    tokenizer.save(str(folder / "grown/tokenizer.json"))
    named = [{"name": "default", "template": DEFAULT}, {"name": "tool_use", "template": FOR_TOOLS}]
    (folder / "own.json").write_text(json.dumps({"chat_template": named}))
    (folder / "chat.jsonl").write_text((json.dumps({"prompt": "hi", "completion": "yo"}) + "\n") * 4)
    job = {"model_name": folder / "source", "override_model_config": True, "vocab_size": 264, "use_sft": True}
    job |= {"dataset_type": "grain", "grain_file_type": "jsonl", "grain_train_files": folder / "chat.jsonl"}
    job |= {"chat_template_path": folder / "own.json", "max_target_length": 32, "per_device_batch_size": 1}
    train(folder, "steps=1", "enable_tensorboard=false", **job | grown)
    for name in ("source", "grown"):
        shutil.rmtree(folder / name)
    (folder / "own.json").unlink()
    return folder / "run"


def test_the_export_has_the_templates_of_training_and_stops_where_its_turns_ended(run, tmp_path):
    export.main([None, run, out := tmp_path / "out"])
    assert [(out / name).read_text() for name in ("chat_template.jinja", TOOL_FILE)] == [DEFAULT, FOR_TOOLS]
    assert read(out / "tokenizer_config.json") == {"bos_token": "<s>", "eos_token": "</s>"}
    assert read(out / "generation_config.json") == {"eos_token_id": [EOS, TURN, CALL], "top_k": 7}
    fields = read(out / "config.json")
    assert (fields["eos_token_id"], fields["pad_token_id"], fields["vocab_size"]) == ([EOS, TURN, CALL], 3, 264)
    export.main([None, run, bare := tmp_path / "bare", "--tokenizer", "none"])
    assert read(bare / "generation_config.json") == read(out / "generation_config.json")


def checkpoint_of(folder, with_copies=True, **settings):
    """Writes the manifest and the files of a run on conversations, with no weights."""
    config = tiny_config(dataset_type="grain", grain_file_type="jsonl", grain_train_files="a", use_sft=True, **settings)
    fingerprint, files = tokenizer_to_save(config, record.StartingPoint("random"))
    identity = {cursors.TEMPLATE: Template(config, Tokenizer(config)).fingerprint, "the tokenizer": fingerprint}
    described = manifest.describe(config, identity, 1, files if with_copies else {})
    described |= {"tokenizer": fingerprint} if with_copies else {}
    contents = {f"origin/{name}": content for name, content in files.items()}
    for name, content in (contents | {manifest.MANIFEST: manifest.sealed(described, {}, {})}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return record.Record(manifest.read(folder))


def test_a_tokenizers_named_templates_are_kept_unless_the_run_had_its_own(tmp_path):
    named = write_chat_tokenizer(tmp_path / "words", ["<|turn|>", "<|call|>"])
    other = shutil.copytree(tmp_path / "words", tmp_path / "other")
    (tmp_path / "words" / TOOL_FILE).parent.mkdir()
    templates = {"chat_template.jinja": DEFAULT, TOOL_FILE: FOR_TOOLS, "additional_chat_templates/rag.jinja": "rag"}
    for name, text in templates.items():
        (tmp_path / "words" / name).write_text(text)
    theirs, own = checkpoint_of(tmp_path / "a", **named), checkpoint_of(tmp_path / "b", **named, chat_template=DEFAULT)
    shutil.rmtree(tmp_path / "words")

    def found(run, moved=None):
        specials, files = exported(run, moved)
        return specials.turn_ends, {name: files[name].decode() for name in files if "template" in name}

    assert template_of(theirs.config, for_tools=True)[1] == FOR_TOOLS
    assert found(theirs) == ((TURN, CALL), templates)
    assert found(theirs, str(other)) == ((TURN, CALL), {"chat_template.jinja": DEFAULT, TOOL_FILE: FOR_TOOLS})
    assert found(own) == ((TURN,), {"chat_template.jinja": DEFAULT})


def test_bytes_are_exported_with_the_spellings_of_the_template_and_a_changed_one_is_refused(tmp_path):
    (path := tmp_path / "own.jinja").write_text(text := DEFAULT.replace("<|turn|>", "</s>"))
    settings = {"tokenizer_type": "bytes", "chat_template_path": path}
    runs = checkpoint_of(tmp_path / "a", **settings), checkpoint_of(tmp_path / "b", False, **settings, chat_version=1)
    for run in runs:
        specials, files = exported(run, None)
        assert (specials.turn_ends, files["chat_template.jinja"].decode()) == ((EOS,), text)
        tokenizer = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
        assert tokenizer.encode("<s>a</s>", add_special_tokens=False).ids == [256, 97, EOS]
    path.write_text(text.replace(":", "="))
    assert exported(runs[0], None)[1]["chat_template.jinja"].decode() == text
    with pytest.raises(InputError, match=r"own\.jinja has changed since"):
        exported(runs[1], None)


class Scripted:
    """Stands in for the decoder. It keeps its prompts, and answers "yo", ends the turn, and would go on."""

    def __init__(self):
        self.prompts = []

    def __call__(self, prompts, most, sampling, is_done, seeds):
        self.prompts += prompts
        script = [*b"yo", TURN, *b"more", EOS]
        return [next(script[:n] for n in range(1, len(script) + 1) if is_done(script[:n]))] * len(prompts)


def test_generate_answers_under_the_runs_template(run, monkeypatch, capsys):
    decoder = Scripted()
    monkeypatch.setattr(sample, "Decoder", lambda *_: decoder)
    monkeypatch.setattr(sample, "load_params", lambda *_: None)
    generate.main([None, f"load_parameters_path={run}", "prompt=hi", "apply_chat_template=true"])
    shown = capsys.readouterr()
    assert (shown.out, decoder.prompts) == ("yo\n", [[256, *b"u:hi", TURN, *b"a:"]])
    assert "without effect" not in shown.err
    config, _ = weights_source.configured([None, f"load_parameters_path={run}", "apply_chat_template=true"], True)
    assert template_of(config, for_tools=True)[1] == FOR_TOOLS


def test_the_harness_prompts_under_the_runs_template(run, monkeypatch):
    backend = pytest.importorskip("maxtext.trainers.lm_eval_backend", exc_type=ModuleNotFoundError)
    decoder, model = Scripted(), backend.MaxTextLM(load_parameters_path=run)
    monkeypatch.setattr(backend, "Decoder", lambda *_: decoder)
    asked = [{"role": "user", "content": "hi"}]
    assert model.chat_template(True) == DEFAULT and model.tokenizer_name
    begun = model.apply_chat_template([*asked, {"role": "assistant", "content": "It is "}], add_generation_prompt=False)
    assert begun == "<s>u:hi<|turn|>a:It is "
    for context, answer in ((model.apply_chat_template(asked), "yo"), ("hi", "yomore")):
        request = backend.Instance("generate_until", {}, (context, {"until": [], "max_gen_toks": 9}), 0)
        assert model.generate_until([request]) == [answer]
    assert decoder.prompts == [[256, *b"u:hi", TURN, *b"a:"], [*b"hi"]]
