"""Checks multi-token prediction and QK-clip on every mesh axis and across a restart, and that QK-clip bounds logits."""

from string import ascii_lowercase

import numpy as np
import pytest

from tests.parallel.test_layouts import assert_same, loss_and_gradients
from tests.trainers.test_prediction import LATENT
from tests.utils.test_helpers import column, maths, text_settings, train, write_documents

BOTH = LATENT | {"mtp_num_layers": 2, "use_qk_clip": True, "attention": "autoselected", "v_head_dim": 6}
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "routed_bias": True, "load_balance_loss_weight": 0.1}
MODEL = BOTH | ROUTED | {"max_segments_per_seq": 3, "base_num_decoder_layers": 4, "scan_layers": True}
MODEL |= {"attention_pattern": "KGGG", "delta_type": "gdn", "gdn_num_key_heads": 2, "gdn_num_value_heads": 4}
MODEL |= {"gdn_key_head_dim": 8, "gdn_value_head_dim": 8, "gdn_chunk_size": 8, "shared_experts": 1}
LAYOUTS = [
    {"ici_fsdp_parallelism": 2, "ici_tensor_parallelism": 2, "ici_context_parallelism": 2},
    {"ici_expert_parallelism": 2, "ici_pipeline_parallelism": 2, "ici_data_parallelism": 2, "remat_policy": "full"},
    {"ici_context_parallelism": 2, "context_parallel_strategy": "all_gather", "ici_data_parallelism": 2}
    | {"ici_tensor_sequence_parallelism": 2, "use_collective_matmul": True, "rows_per_pass": 2, "scan_layers": False},
]


@pytest.fixture(scope="module")
def on_one_device():
    return loss_and_gradients(MODEL, 1)


@pytest.mark.on_request("each takes about 20 seconds", except_for=["layout0"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_layout_changes_a_gradient_or_a_logit(layout, on_one_device, eight_devices):
    assert_same(eight_devices(loss_and_gradients, MODEL | layout, 8), on_one_device)


def test_neither_a_restart_nor_accumulation_changes_a_run(tmp_path):
    keys = BOTH | ROUTED | text_settings(tmp_path) | {"opt_type": "muon", "qk_clip_threshold": 2, "num_epoch": 9}
    keys |= {"routed_bias_update_rate": 0.01, "learning_rate_schedule_steps": 6}
    whole = train(tmp_path / "whole", **keys)
    train(tmp_path / "parts", **keys, steps=3)
    assert maths(train(tmp_path / "parts", **keys)) == maths(whole)
    split = train(tmp_path / "split", **keys, per_device_batch_size=2, gradient_accumulation_steps=2)
    for name in ("learning/loss", "learning/mtp_loss", "learning/max_logits"):
        np.testing.assert_allclose(column(split, name), column(whole, name), rtol=1e-4)


def test_diloco_logs_the_mean_loss_and_the_largest_logit(tmp_path, eight_devices):
    keys = BOTH | {"steps": 1, "per_device_batch_size": 1, "enable_checkpointing": False}
    (plain,) = eight_devices(train, tmp_path / "plain", **keys)
    (found,) = eight_devices(train, tmp_path / "diloco", **keys, enable_diloco=True, ici_diloco_parallelism=2)
    for name in ("learning/mtp_loss", "learning/max_logits"):
        assert found[name] == pytest.approx(plain[name], rel=1e-5)


def invented_text(path):
    """Writes documents of Zipf-distributed words. Each has only a few, so it pays to attend to their earlier uses."""
    random = np.random.RandomState(0)  # NumPy keeps this generator's numbers the same in every version.
    words = ["".join(random.choice([*ascii_lowercase], size)) for size in random.randint(2, 9, 2000)]
    shares = 1 / np.arange(1, len(words) + 1)
    topics = random.choice(words, (8000, 8), p=shares / shares.sum())
    return write_documents(path, [" ".join(random.choice(topic, 20)) for topic in topics])


@pytest.mark.optimized
@pytest.mark.on_request("trains two models for 400 steps")
def test_qk_clip_holds_logits_that_otherwise_grow(tmp_path):
    keys = LATENT | {"dataset_type": "grain", "grain_file_type": "jsonl", "tokenizer_type": "bytes", "num_epoch": 9}
    keys |= {"grain_train_files": invented_text(tmp_path / "text.jsonl"), "enable_checkpointing": False}
    keys |= {"base_emb_dim": 64, "max_target_length": 128, "per_device_batch_size": 16, "steps": 400}
    keys |= {"opt_type": "muon", "learning_rate": 0.03, "lr_schedule_type": "constant", "use_qk_clip": True}
    keys |= {"adam_weight_decay": 0}  # It would shrink the norms' scales, and the logits with them.
    free, held = (train(tmp_path / str(limit), **keys, qk_clip_threshold=limit)[-50:] for limit in (1e9, 12))
    logits, losses = (
        [np.mean(column(run, f"learning/{name}")) for run in (free, held)] for name in ("max_logits", "loss")
    )
    print(f"largest logits {logits}, losses {losses}")
    assert logits[0] > 2 * 12
    assert logits[1] == pytest.approx(12, rel=0.2)
    assert losses[1] < 1.05 * losses[0]
