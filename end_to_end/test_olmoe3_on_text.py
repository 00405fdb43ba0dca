"""A small OLMoE3 with sampled pools learns English, balances its experts, and resumes bit for bit."""

import shutil
from pydoc_data.topics import topics

import numpy as np
import pytest

from tests.utils.test_helpers import column, maths, train, write_documents

MODEL = (
    "model_name=olmoe3-30m override_model_config=true base_emb_dim=64 base_mlp_dim=128 base_num_decoder_layers=3 "
    "attention_pattern=KKG head_dim=32 num_experts=16 num_experts_per_tok=2 base_moe_mlp_dim=32 moe_latent_dim=32 "
    "emo_min_document_expert_pool=4 emo_max_document_expert_pool=16 emo_eval_document_expert_pool=16 vocab_size=512 "
    "conventions=olmo_core load_balance_loss_weight=0.02 router_z_loss_weight=1e-5 learning_rate=5e-3 steps=120 "
    "dataset_type=grain grain_file_type=jsonl tokenizer_type=bytes max_target_length=128 per_device_batch_size=8 "
    "kda_chunk_size=16 scan_layers=true checkpoint_period=100"
)


@pytest.mark.optimized
def test_it_learns_balances_and_resumes(tmp_path):
    paragraphs = [part for topic in topics.values() for part in topic.split("\n\n") if len(part) > 80]
    data = write_documents(tmp_path / "text.jsonl", paragraphs)
    rows = train(tmp_path, *MODEL.split(), grain_train_files=data)
    loss, imbalance = column(rows, "learning/ce_loss"), column(rows, "learning/load_imbalance")
    print(f"loss {loss[0]:.2f} to {np.mean(loss[-10:]):.2f}, imbalance at the end {np.mean(imbalance[-10:]):.2f}")
    assert np.mean(loss[-10:]) < 2.5 < 6 < loss[0]
    assert np.mean(imbalance[-10:]) < 2.5  # One pair of experts for all tokens would give 8.

    shutil.rmtree(tmp_path / "run/checkpoints/119")
    assert maths(train(tmp_path, *MODEL.split(), grain_train_files=data)) == maths(rows)
