"""What prepare_data leaves alone in its folder, and what it leaves behind."""

import json
import shlex

import pytest

from maxtext import prepare_data
from maxtext.data.readers import megatron
from maxtext.errors import InputError, RunError
from tests.utils.sources import TEXT, lettered, loader, mixture, read, texts
from tests.utils.test_helpers import TINY, arguments


@pytest.fixture
def prepare(tmp_path, capsys):
    def printed(**settings):
        prepare_data.main([None, *arguments(**TINY | TEXT | {"prepared_data_dir": tmp_path} | settings)])
        return dict(word.split("=") for word in shlex.split(capsys.readouterr().out))

    return printed


def sources(folder, **weights):
    return {name: {"path": lettered(folder, name, [5] * 40), "weight": weight} for name, weight in weights.items()}


def test_the_users_mixture_stays_and_an_unused_source_is_prepared(prepare, tmp_path):
    given = mixture(tmp_path, **sources(tmp_path, a=0, b=1))
    before = (tmp_path / "mixture.json").read_bytes()
    printed = prepare(**given)
    assert (tmp_path / "mixture.json").read_bytes() == before and prepare(**given) == printed
    assert set(texts(read(loader(2, **printed), 1))) == {"bbbbb"}
    later = json.loads((tmp_path / "mixture-2.json").read_text())
    assert later["a"]["weight"] == 0
    files = {"grain_train_mixture_config_path": "", "grain_train_files": later["a"]["path"]}
    assert set(texts(read(loader(2, **printed | files), 1))) == {"aaaaa"}


def test_our_own_mixture_is_replaced_until_it_is_edited(prepare, tmp_path):
    ours = tmp_path / "tokens/mixture.json"
    for weight in (1, 3):
        prepare(**mixture(tmp_path, **sources(tmp_path, a=weight, b=1)), prepared_data_dir=ours.parent)
    assert json.loads(ours.read_text())["a"]["weight"] == 0.75
    ours.write_text(edited := ours.read_text().replace("0.75", "0.7"))
    prepare(**mixture(tmp_path, **sources(tmp_path, a=3, b=1)), prepared_data_dir=ours.parent)
    assert ours.read_text() == edited


def test_a_failure_does_not_block_the_folder(prepare, tmp_path, monkeypatch):
    def full(*_):
        left.append((tmp_path / "train.json").read_bytes())
        raise OSError("no space")

    left = []
    with monkeypatch.context() as patch, pytest.raises(RunError):
        patch.setattr(megatron, "write", full)
        prepare(grain_train_files=lettered(tmp_path, "a", [5]))
    assert not (tmp_path / "train.json").exists()
    (tmp_path / "train.json").write_bytes(left[0])  # As a kill leaves it.
    assert set(texts(read(loader(2, **prepare(grain_train_files=lettered(tmp_path, "b", [5] * 40))), 1))) == {"bbbbb"}


def test_the_users_file_with_the_name_of_our_record_stays(prepare, tmp_path):
    (tmp_path / "train.json").write_text('{"text": "mine"}')
    with pytest.raises(InputError, match="not a file that prepare_data wrote"):
        prepare(grain_train_files=lettered(tmp_path, "a", [5]))
    assert (tmp_path / "train.json").read_text() == '{"text": "mine"}'
