"""The start of the writer. The errors are those that wandb 0.32 raises after a server's 503 and 401."""

import pytest
import wandb

from maxtext.errors import InputError
from maxtext.metrics.weights_and_biases import OFFLINE_FILES, writer
from tests.utils.test_helpers import tiny_config

KEY = "0123456789" * 4


@pytest.fixture
def config(tmp_path, monkeypatch):
    (tmp_path / "key").write_text(f"{KEY}\n")
    monkeypatch.setenv("WANDB_API_KEY_FILE", str(tmp_path / "key"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    return tiny_config(base_output_directory=tmp_path, run_name="run", enable_wandb=True)


def failing_online(monkeypatch, message):
    def init(settings, mode=None, real=wandb.init, **options):
        if mode == "offline":
            return real(settings=settings, mode=mode, **options)
        assert settings.api_key == KEY
        raise wandb.errors.CommError(message)

    monkeypatch.setattr(wandb, "init", init)


def test_after_an_outage_the_run_logs_offline(config, monkeypatch, capsys):
    failing_online(monkeypatch, "Timed out while retrying: HTTP 503: {}")
    with writer(config) as write:
        write(0, {"learning/loss": 1.5})
    (log,) = (config.run_directory / "wandb").glob(OFFLINE_FILES)
    assert b"learning/loss" in log.read_bytes() and KEY.encode() not in log.read_bytes()
    assert f"run wandb sync on wandb/{log.parent.name} " in capsys.readouterr().err


def test_a_refused_or_missing_key_is_bad_input_and_is_not_shown(config, monkeypatch):
    failing_online(monkeypatch, f'<HTTP status 401 "Unauthorized"> for {KEY}')
    with pytest.raises(InputError, match="401") as refused, writer(config):
        pass
    monkeypatch.setenv("WANDB_API_KEY_FILE", KEY)
    with pytest.raises(InputError, match="must name a file") as missing, writer(config):
        pass
    assert KEY not in f"{refused.value}{missing.value}"
