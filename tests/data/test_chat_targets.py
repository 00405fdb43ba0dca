"""The targets of conversations under templates of several shapes, and conversations that are too long."""

import json
import re

import pytest
import tokenizers

from maxtext import inspect_data
from maxtext.data import source_sizes
from maxtext.data.chat import templates
from maxtext.data.chat.targets import Template
from maxtext.data.chat.turns import _marker
from maxtext.data.mixing.usage import Meter
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError
from tests.data.test_masks import CHAT, PLAIN, turns, written
from tests.utils.sources import TEXT, loader, read
from tests.utils.test_helpers import TINY, arguments, tiny_config, train

SPECIALS = re.findall("<.+?>", "<s></s><U><A><R></R><end><done><go><call></call><think></think>")
CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
)
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
# As in Gemma 4's, calls and their results come before the content in one turn, and only a prompt has an empty thought.
ONE_TURN = (
    "{% for m in messages %}{% set after = messages[loop.index:] %}"
    "{% if m.role == 'user' %}<U>{{ m.content | trim }}<end>\n{% elif m.role == 'assistant' %}"
    "{{ '<A>' if loop.previtem.role != 'tool' }}" + THOUGHT + CALLS + "{% if m.tool_calls %}"
    "{% for r in after %}{% if r.role != 'tool' %}{% break %}{% endif %}<R>{{ r.content }}</R>{% endfor %}"
    "{{ '<R>' if not after }}{% endif %}{{ m.content }}{{ '<end>\n' if m.content }}{% endif %}{% endfor %}"
    "{{ '<A><think></think>' if add_generation_prompt and messages[-1].role != 'tool' }}"
)
# As in GLM's, a turn has no end but the next header.
OPEN = (
    "{% for m in messages %}{% if m.role == 'user' %}<U>{% elif m.role == 'assistant' %}<A>" + THOUGHT + ""
    "{% elif loop.previtem.role != 'tool' %}<R>{% endif %} {{ m.content }}" + CALLS + "{% endfor %}"
    "{{ '<A>' if add_generation_prompt }}"
)
# As in gpt-oss's, calls, earlier answers and the last one end in different tokens, and <end> also ends a thought.
THREE_ENDS = (
    "{% for m in messages %}<s>{{ m.role }}{% if m.role != 'assistant' %}:{{ m.content | tojson }}<end>"
    "{% elif m.tool_calls %}" + CALLS + "<go>{% elif loop.last %}"
    "{% if m.thinking %}~{{ m.thinking }}<end><s>assistant{% endif %}:{{ m.content }}<done>"
    "{% else %}:{{ m.content }}<end>{% endif %}{% endfor %}{{ '<s>assistant' if add_generation_prompt }}"
)
# As in DeepSeek's, arguments are text, calls need a null content, and the prompt opens a thought.
WANTS_TEXT = (
    "{% for m in messages %}{% if m.role == 'user' %}<U>{{ m.content }}{% elif m.role == 'tool' %}<R>{{ m.content }}"
    "</R>{% else %}<A>" + THOUGHT + "{% if m.content is none %}{% for c in m.tool_calls %}"
    "{{ '<call>' + c.id + c.function.arguments + '</call>' }}{% endfor %}{% else %}{{ m.content }}{% endif %}</s>"
    "{% endif %}{% endfor %}{{ '<A><think>' if add_generation_prompt }}"
)


def user(content):
    return {"role": "user", "content": content}


def result(content):
    return {"role": "tool", "content": content}


def answer(content, *values, **more):
    calls = [{"id": f"#{x}", "type": "function", "function": {"name": "fn", "arguments": {"x": x}}} for x in values]
    return {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {}) | more


def call(value):
    return f'<call>fn{{"x": {value}}}</call>'


AGENT = [
    user("q \n"),
    answer("", 1, 2, reasoning_content="hm"),
    result("one"),
    result(""),
    answer("a"),
    user("a"),
    answer("", 3),
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Each character is a token."""
    folder = tmp_path_factory.mktemp("tokenizer")
    built = tokenizers.Tokenizer(tokenizers.models.BPE({chr(id): id for id in range(128)}, []))
    built.add_special_tokens(SPECIALS)
    built.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    return {"tokenizer_type": "huggingface", "tokenizer_path": folder}


@pytest.fixture
def targets(tokenizer, tmp_path):
    def of(template, messages, tools=None, **more):
        """The conversation, with its targets in «»."""
        files = {"grain_train_files": written(tmp_path / "chat", {"messages": messages, "tools": tools})}
        ((batch, _),) = read(loader(1, **CHAT | tokenizer | files | {"chat_template": template} | more))
        pairs = [
            (batch.inputs[0, 0], False),
            *zip(batch.targets[batch.padding_mask], batch.loss_mask[batch.padding_mask], strict=True),
        ]
        spelled = [(chr(id) if id < 128 else SPECIALS[id - 128], counted) for id, counted in pairs]
        return "".join(f"«{token}»" if counted else token for token, counted in spelled).replace("»«", "")

    return of


@pytest.mark.parametrize(
    ("template", "wanted", "stops"),
    [
        (
            ONE_TURN,
            f"<U>q<end>\n<A>«<think>hm</think>{call(1)}{call(2)}<R>»one</R><R></R>«a<end>»\n"
            f"<U>a<end>\n<A>«{call(3)}<R>»",
            ["<end>", "<R>"],
        ),
        (
            OPEN,
            f"<U> q \n<A>«<think>hm</think> {call(1)}{call(2)}<R>» one <A>« a<U>» a<A>« {call(3)}<R>»",
            ["<U>", "<R>"],
        ),
        (
            THREE_ENDS,
            f'<s>user:"q \\n"<end><s>assistant«{call(1)}{call(2)}<go>»<s>tool:"one"<end><s>tool:""<end>'
            f'<s>assistant«:a<end>»<s>user:"a"<end><s>assistant«{call(3)}<go>»',
            ["<done>", "<go>"],
        ),
        (
            WANTS_TEXT,
            '<U>q \n<A><think>«hm</think><call>#1{"x": 1}</call><call>#2{"x": 2}</call></s>»<R>one</R><R></R>'
            '<A>«a</s>»<U>a<A>«<call>#3{"x": 3}</call></s>»',
            ["</s>"],
        ),
    ],
    ids=["one turn", "open", "three ends", "wants text"],
)
def test_the_targets_are_what_the_model_writes(template, wanted, stops, targets, tokenizer):
    assert targets(template, AGENT) == wanted
    config = tiny_config(**TEXT | CHAT | tokenizer, grain_train_files="unread", chat_template=template)
    assert [SPECIALS[id - 128] for id in Template(config, Tokenizer(config)).stop_ids()] == stops


@pytest.mark.parametrize(
    ("template", "messages", "wanted"),
    [
        (OPEN, turns("q", "a"), "<U> q<A>« a<U>»"),
        (ONE_TURN, [user("q"), answer("a", 1), result("r")], f"<U>q<end>\n<A>«{call(1)}<R>»r</R>«a<end>»\n"),
        (
            THREE_ENDS,
            [user("q"), answer("a", thinking="t")],
            '<s>user:"q"<end><s>assistant«~t<end><s>assistant:a<done>»',
        ),
        (WANTS_TEXT, turns("<A>x</s>", "</s>y</s>", "", "z"), "<U><A>x</s><A>«</s>y</s></s>»<U><A>«z</s>»"),
        (WANTS_TEXT, [answer("a"), answer("b"), user("q")], "<A>«a</s>»<A>«b</s>»<U>q"),
        (OPEN, [user("q"), answer("a", weight=0), *turns("r", "b")], "<U> q<A> a<U> r<A>« b<U>»"),
        (
            "{% for m in messages %}{{ m.role[0] }}{{ loop.index }}:{{ m.content }};{% endfor %}"
            "{{ 'a%d:' % (messages | length + 1) if add_generation_prompt }}",
            turns(*"uvwxyz"),
            "u1:u;a2:«v;»u3:w;a4:«x;»u5:y;a6:«z;»",
        ),
        (
            "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ '<fin>' if loop.last else '<more>' }}\n{% endfor %}",
            turns(*"uvwx"),
            "user:u<more>\nassistant:«v<more>»\nuser:w<more>\nassistant:«x<fin>»\n",
        ),
        (OPEN, turns(_marker(1), _marker(0)), f"<U> {_marker(1)}<A>« {_marker(0)}<U>»"),
        (OPEN.replace("m.content", "m.content | upper"), turns("q", "a"), "<U> Q<A>« A<U>»"),
        (
            OPEN,
            [user("q"), answer("", 1), *turns("x<R>y", "a")],
            f"<U> q<A>« {call(1)}<U>» x<R>y<A>« a<U>»",
        ),
    ],
    ids=[
        *("last stop", "after results", "thought", "spelled stops", "no question", "weight", "numbered", "plain tags"),
        *("markers", "upper case", "a user's stop"),
    ],
)
def test_turns_of_other_shapes(template, messages, wanted, targets):
    assert targets(template, messages) == wanted


def test_a_token_that_closes_all_calls_does_not_end_the_turn(targets):
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}" + CALLS + "{{ '<go>' if m.tool_calls }}"
        "{{ '</s>' if loop.last else '<end>' }}{% endfor %}"
    )
    wanted = f"user:q<end>assistant:«{call(1)}<go><end>»tool:r<end>assistant:«{call(2)}<go></s>»"
    assert targets(template, [user("q"), answer("", 1), result("r"), answer("", 2)]) == wanted


def test_a_weight_of_0_holds_where_all_else_is_a_target(targets):
    messages = [user("q"), answer("a", weight=0), *turns("r", "b")]
    assert targets(WANTS_TEXT, messages, sft_train_on_completion_only=False) == "<U>«q<A>»a</s>«<U>r<A>b</s>»"


def test_a_conversation_with_tools_takes_the_tool_use_template(targets, tmp_path):
    named = [{"name": "default", "template": OPEN}, {"name": "tool_use", "template": WANTS_TEXT}]
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": named}))
    found = [targets("", turns("q", "a"), x, chat_template_path=tmp_path / "t.json") for x in (None, [{"name": "fn"}])]
    assert found == ["<U> q<A>« a<U>»", "<U>q<A>«a</s>»"]


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (PLAIN.replace("%}[assistant]", "%}[bot]"), turns("q", "a"), "start of the assistant's turn in message 2"),
        (PLAIN.replace("in messages", "in messages * 2"), turns("q", "a"), "cannot be found with certainty"),
        (PLAIN.replace("| trim }}", "}}{{ m.content | length }}"), turns("q", "a"), "places are not certain"),
        (PLAIN, [user("q"), answer("", 1)], "leaves out a call of fn in message 2"),
        (OPEN.replace("tool_calls or []", "get('tool_calls', [])[:1]"), AGENT, "only one of the calls in message 2"),
        (OPEN.replace("in messages", "in messages if m.role != 'tool'"), AGENT, "leaves out message 3"),
        (OPEN, [user("q"), answer("a", weight=0)], "no target"),
    ],
    ids=["other prompt", "repeated", "counted", "no calls", "one call", "no results", "all context"],
)
def test_what_cannot_be_found_is_refused(template, messages, message, targets):
    with pytest.raises(InputError, match=message):
        targets(template, messages)


@pytest.mark.parametrize("only_completions", [True, False])
def test_a_call_or_a_result_that_the_template_drops_is_refused(only_completions, targets):
    messages, settings = (
        [user("q"), answer("I use fn.", 1), result("r")],
        {"sft_train_on_completion_only": only_completions},
    )
    with pytest.raises(InputError, match="leaves out a call of fn in message 2"):
        targets(OPEN.replace(CALLS, ""), messages, **settings)
    with pytest.raises(InputError, match="leaves out message 3"):
        targets(OPEN.replace("in messages", "in messages if m.role != 'tool'"), messages, **settings)


@pytest.mark.parametrize(
    ("spelled", "wanted"), [("name", "fn"), ("name == 'fn' and 'fn%s' % c.function.arguments.x", "fn1")]
)
def test_a_template_can_write_calls_in_its_own_way(spelled, wanted, targets):
    template = OPEN.replace(CALLS, "{% for c in m.tool_calls %}{{ c.function." + spelled + " }}{% endfor %}")
    assert targets(template, [user("q"), answer("", 1)]).startswith(f"<U> q<A>« {wanted}<")


@pytest.mark.parametrize("template", [ONE_TURN, OPEN, THREE_ENDS, WANTS_TEXT], ids=range(4))
def test_the_messages_rendered_grow_linearly_with_the_turns(template, targets, monkeypatch):
    verbatim, rendered = templates.Renderer.verbatim, []

    def counting(self, messages, *more, **options):
        rendered.append(len(messages))
        return verbatim(self, messages, *more, **options)

    monkeypatch.setattr(templates.Renderer, "verbatim", counting)
    messages = [user("q"), *[answer("", 1), result("r")] * 30, *[answer("a"), user("q")] * 30]
    assert targets(template, messages, max_target_length=4096, document_streams=1).count("«") == 60
    assert sum(rendered) < 5 * len(messages)


def test_a_conversation_that_is_too_long_keeps_its_whole_turns_as_a_conversation_of_their_own(targets):
    messages = [user("q"), answer("a", thinking="t"), user("r"), answer("b" * 40)]
    wanted = '<s>user:"q"<end><s>assistant«~t<end><s>assistant:a<done>»'  # 36 tokens.
    assert targets(THREE_ENDS, messages, max_target_length=35) == wanted


def test_an_answer_is_kept_if_it_fits_once_earlier_reasoning_is_dropped(targets):
    thinking = [user("q"), answer("a", thinking="t" * 99)]
    wanted = '<s>user:"q"<end><s>assistant«:a<end>»' * 3 + '<s>user:"r"<end><s>assistant«:b<done>»'
    assert targets(THREE_ENDS, [*thinking * 3, *turns("r", "b", "s", "c" * 99)], max_target_length=100) == wanted


def overlong(folder):
    """A turn of one letter each way takes 26 tokens under PLAIN, and BOS one more."""
    rows = [turns("q", "a")] * 5 + [turns("q", "a", "r", "b" * 20)] * 3 + [turns("q" * 40, "a")] * 2
    path = written(folder / "chat", *({"messages": messages} for messages in rows))
    return CHAT | {"grain_train_files": path, "chat_template": PLAIN, "max_target_length": 32}


def test_shortened_and_skipped_conversations_are_counted_also_over_a_resume(tmp_path, capsys):
    settings = overlong(tmp_path) | {"enable_data_shuffling": True}
    data, name = loader(2, **settings), f"data/{tmp_path / 'chat'}"
    reads = list(data.reads({}))
    assert [int(x.batch.loss_mask.sum()) for x in reads] == [4] * 4
    first = Meter(data.sources, {})
    first.add(reads[0].usage)
    resumed = Meter(data.sources, json.loads(json.dumps(first.saved)))
    *_, record = (resumed.add(x.usage) for x in loader(2, **settings).reads(reads[0].cursor))
    assert (record[f"{name}/shortened_conversations"], record[f"{name}/skipped_conversations"]) == (3, 2)

    inspect_data.main([None, *arguments(**TINY | TEXT | settings, report_file=tmp_path / "report.json")])
    (source,) = json.loads((tmp_path / "report.json").read_text())["sources"].values()
    assert (source["shortened_conversations"], source["skipped_conversations"]) == (3, 2)
    assert "3 shortened to whole turns, 2 skipped" in capsys.readouterr().out
    source_sizes.check_conversations(data.sources)


def test_a_source_that_is_mostly_too_long_is_refused_before_training(tmp_path):
    settings = TEXT | overlong(tmp_path) | {"max_target_length": 16}
    with pytest.raises(InputError, match=re.escape(f"max_target_length=16 loses 100% of {tmp_path / 'chat'}")):
        train(tmp_path / "run", **settings, steps=1, base_num_decoder_layers=1)
    source_sizes.check_conversations(loader(1, **settings, use_truncation=True).sources)


def test_a_run_that_began_with_version_1_keeps_its_masks_and_its_splitting(targets, tmp_path):
    assert targets(OPEN, [user("q"), answer("a", weight=0)], chat_version=1) == "<U> q<A>« a»"
    files = {"grain_train_files": written(tmp_path / "long", {"messages": turns("q" * 20, "a")})}
    settings = files | {"chat_template": PLAIN, "max_target_length": 32, "chat_version": 1}
    assert [int(batch.loss_mask.sum()) for batch, _ in read(loader(1, **CHAT | settings))] == [0, 2]
