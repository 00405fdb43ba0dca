import os

import numpy as np
import pytest

from maxtext.errors import InputError
from maxtext.specs.cores import cores
from maxtext.specs.layout import layout
from maxtext.specs.model import model_spec
from tests.utils.test_helpers import column, command, records, run_arguments, text_settings, tiny_config, train

LARGE = {"base_emb_dim": 256, "base_mlp_dim": 1024, "vocab_size": 8192, "max_target_length": 512}


def chosen(offered, sequences_at_once=1, **settings):
    config = tiny_config(**settings)
    return cores(config, model_spec(config), layout(config, 1, 1), sequences_at_once, offered)


def test_each_core_gets_whole_micro_batches_of_a_step_that_is_large_enough():
    assert chosen(8) == 1
    assert [chosen(offered, **LARGE, per_device_batch_size=6) for offered in (0, 1, 2, 5, 8)] == [1, 1, 2, 3, 6]
    assert chosen(8, 3, **LARGE, per_device_batch_size=6) == 2
    assert chosen(8, **LARGE, enable_diloco=True) == 1
    with pytest.raises(InputError, match=r"cpu_cores=3 .* one of \[1, 2, 4\]"):
        chosen(3, cpu_cores=3)
    with pytest.raises(InputError, match="cpu_cores=2 is for the train command"):
        chosen(0, cpu_cores=2)


@pytest.mark.cpu_only
@pytest.mark.slow
def test_cores_change_neither_the_batch_nor_the_results_and_their_run_resumes_without_them(tmp_path):
    settings = text_settings(tmp_path) | {"num_experts": 4, "num_experts_per_tok": 2, "base_num_decoder_layers": 1}
    settings |= {"load_balance_loss_weight": 0.1, "load_balance_group_seqs": 2, "learning_rate_schedule_steps": 6}
    settings |= {"eval_interval": 2, "grain_eval_files": settings["grain_train_files"], "eval_per_device_batch_size": 3}
    settings["train_on_eval_files"] = True
    alone = train(tmp_path / "alone", **settings)
    variables = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    result = command("maxtext.train", *run_arguments(tmp_path, **settings, cpu_cores=2, steps=4), env=variables)
    assert result.returncode == 0 and "micro-batches on 2 cores" in result.stderr and len(records(tmp_path)) == 4
    shared = train(tmp_path, **settings)
    for name in ("learning/loss", "learning/raw_grad_norm", "learning/load_imbalance", "perf/per_device_tokens"):
        np.testing.assert_allclose(column(shared, name), column(alone, name), rtol=1e-5)
    np.testing.assert_allclose(column(shared[::2], "eval/avg_loss"), column(alone[::2], "eval/avg_loss"), rtol=1e-5)
