import signal

import pytest

from maxtext import average, command, compare, export, launch, sweep
from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError
from maxtext.redaction import redacted, without_secrets

SPELLINGS = [
    ["hf_access_token=s3cr3t"],
    ["--hf_access_token=s3cr3t"],
    ["--hf-access-token", "s3cr3t"],
    ["-HF_TOKEN=s3cr3t"],
    ["--token=s3cr3t"],
    ["--hf_acces_token=s3cr3t"],
    ["hf_access_token", "s3cr3t"],
    ["hf_access_token", "=", "s3cr3t"],
    ["hf_access_token=", "s3cr3t"],
    ["hf_access_token:s3cr3t"],
    ["hf_access_token s3cr3t"],
    ["WANDB_API_KEY=s3cr3t"],
    ["webhook_url=https://alerts.test/s3cr3t"],
    ["--webhook", "https://alerts.test/s3cr3t"],
]


@pytest.mark.parametrize(
    "words", [*SPELLINGS, ["steps=1 hf_access_token=s3cr3t"], ["hf_" + "s3cr3t" * 6], ["model_name=x://me:s3cr3t@y/z"]]
)
def test_a_config_error_shows_no_secret(words):
    with pytest.raises(InputError) as raised:
        initialize([None, *words])
    assert "s3cr3t" not in str(raised.value)


@pytest.mark.parametrize("module", [average, compare, export, launch, sweep])
def test_no_command_prints_a_secret(module, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(command.gc, "set_threshold", lambda _: None)
    monkeypatch.setattr(command, "owns_process", command.threading.Event())
    takes_config = module in (launch, sweep)
    for words in SPELLINGS:
        with pytest.raises(SystemExit, match="2"):
            command.run(module.main, ["", *([] if takes_config else ["a", "b"]), *words], takes_config)
        assert "s3cr3t" not in "".join(capsys.readouterr())


def test_other_words_stay():
    words = ["eos_token=x", "first_token", "out", "hf_access_token=", "steps=3", "HF_TOKEN_PATH=/t", "prompt=a key: b"]
    assert without_secrets(words) == without_secrets(words, takes_config=False) == words
    assert redacted(" ".join(words[:3] + words[4:])) == " ".join(words[:3] + words[4:])
    assert without_secrets(["my_api_key=of-a-plug-in"]) == ["my_api_key=of-a-plug-in"]
