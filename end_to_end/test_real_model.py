"""Compares the losses and text of SmolLM2-135M-Instruct, a download of 270 MB, with those that transformers gives."""

import json

import pytest

from maxtext import generate
from tests.utils.test_helpers import GOLDENS, train, write_documents

GOLDEN = json.loads((GOLDENS / "real_model.json").read_text())
SOURCE = f"hf://{GOLDEN['model']}"
MODEL = [f"model_name={SOURCE}", f"load_parameters_path={SOURCE}", "dtype=float32", "matmul_precision=highest"]
pytestmark = [pytest.mark.optimized, pytest.mark.needs_hub(GOLDEN["model"])]


def test_losses(tmp_path):
    """Trains on one text a step at a learning rate of 0, so each step's loss is that of its text."""
    rows = train(
        tmp_path,
        *MODEL,
        dataset_type="grain",
        grain_file_type="jsonl",
        grain_train_files=write_documents(tmp_path / "texts.jsonl", [case["text"] for case in GOLDEN["cases"]]),
        add_eos=False,
        packing=False,
        enable_data_shuffling=False,
        enable_checkpointing=False,
        per_device_batch_size=1,
        max_target_length=128,
        learning_rate=0,
        steps=len(GOLDEN["cases"]),
    )
    for row, case in zip(rows, GOLDEN["cases"], strict=True):
        assert row["learning/total_weights"] == case["predicted_positions"]
        assert row["learning/ce_loss"] == pytest.approx(case["mean_cross_entropy"], rel=2e-5)


@pytest.mark.parametrize("case", GOLDEN["cases"])
def test_greedy_tokens(case, capsys):
    generate.main([None, *MODEL, f"prompt={case['text']}", f"max_new_tokens={len(case['greedy_ids'])}"])
    assert capsys.readouterr().out == case["text"] + case["greedy_text"] + "\n"
