"""Input is refused if it would take forever to read, or would lose a value."""

import pytest

from maxtext.configs.files import Setting
from maxtext.configs.pyconfig import initialize
from maxtext.configs.values import interpolate
from maxtext.errors import InputError
from maxtext.storage import hub
from maxtext.storage.text import parse_json


def nested(levels, width, last):
    settings = {f"k{level}": f"${{k{level + 1}}}" * width for level in range(levels)} | {f"k{levels}": last}
    return {key: Setting(value, "here") for key, value in settings.items()}


@pytest.mark.parametrize("order", [list, reversed])
def test_references_are_expanded_up_to_the_limits_and_refused_past_them(order):
    def expanded(*shape):
        return interpolate(dict(order(nested(*shape).items())))["k0"].value

    assert expanded(32, 1, "x") == "x"
    assert expanded(20, 2, "x") == "x" * 2**20
    assert expanded(10, 10, "") == ""
    with pytest.raises(InputError, match=r"k\d+ \(here\) has .* more than 32 deep"):
        expanded(33, 1, "x")
    with pytest.raises(InputError, match="over 1,048,576 characters"):
        expanded(10, 10, "x")


def test_a_chain_of_base_configs_has_a_limit(tmp_path):
    (tmp_path / "0.yml").write_text("steps: 3")
    for number in range(1, 102):
        (tmp_path / f"{number}.yml").write_text(f"base_config: {number - 1}.yml")
    assert initialize([None, tmp_path / "100.yml"]).steps == 3
    with pytest.raises(InputError, match=r"101.yml has over 100 base_config files"):
        initialize([None, tmp_path / "101.yml"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"run_name: &a {'x' * 2000}\nadamw_mask: [{'*a,' * 600}]", "aliases stand for over"),
        ("base_config: /dev/zero", "larger than 1 MiB"),
    ],
    ids=["aliases", "no end"],
)
def test_a_small_file_cannot_stand_for_a_huge_one(content, message, tmp_path):
    (tmp_path / "a.yml").write_text(content)
    with pytest.raises(InputError, match=message):
        initialize([None, tmp_path / "a.yml"])


@pytest.mark.parametrize("text", ['{"a": 1, "a": 2}', '{"b": [{"a": {}, "a": {}}]}', '{"a": 1, "a": 2, "a": 1}'])
def test_a_repeated_key_in_json_is_refused(text, tmp_path):
    (tmp_path / "x.json").write_text(text)
    with pytest.raises(InputError, match=r"x.json .*'a' is given twice"):
        hub.read_json(tmp_path / "x.json")


def test_a_repeat_that_loses_nothing_is_read():
    assert parse_json('{"a": 1.5, "a": 1.5}') == {"a": 1.5}
    assert parse_json('{"text": "t", "id": 1, "id": 2}', only="text")["text"] == "t"
