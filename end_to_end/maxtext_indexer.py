"""Compares the indexer's loss with MaxText 0.2.7's, on the same weights and batch, in each stage of its training.

Usage: python -m end_to_end.maxtext_indexer MAXTEXT_PYTHON FOLDER

MAXTEXT_PYTHON is that of an environment with maxtext[tpu]==0.2.7. Runs that FOLDER has already are not repeated.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from benchmarks.peer import ISOLATED, MAXTEXT_KEYS, OFFLINE
from end_to_end.maxtext_checkpoints import DRIVER, PEER_KEYS
from maxtext.configs.pyconfig import initialize
from maxtext.layers.sparse_attention.spec import MAXTEXT_NAMES
from maxtext.models.weights import bind
from tests.utils.test_helpers import arguments, program

ROWS, LENGTH, VOCABULARY = 2, 32, 32
BOTH = {"model_name": "deepseek3.2-671b", "override_model_config": True, "vocab_size": VOCABULARY}
BOTH |= {"base_emb_dim": 16, "base_mlp_dim": 16, "base_moe_mlp_dim": 16, "base_num_decoder_layers": 2}
BOTH |= {"base_num_query_heads": 2, "base_num_kv_heads": 2, "q_lora_rank": 12, "kv_lora_rank": 8, "v_head_dim": 8}
BOTH |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "first_num_dense_layers": 1, "num_experts": 2}
BOTH |= {"num_experts_per_tok": 1, "indexer_n_heads": 16, "indexer_head_dim": 16, "indexer_topk": 8}
BOTH |= {"indexer_loss_scaling_factor": 1.0, "max_target_length": LENGTH, "per_device_batch_size": ROWS}
BOTH |= {"dtype": "float32", "matmul_precision": "highest", "scan_layers": False, "learning_rate": 0.0, "steps": 1}
STAGES = {"warm-up": False, "sparse": True}
MODULES = {"query_down": "wq_a", "query_rank_norm": "q_norm", "query_up": "wq_b", "key_value_down": "wkv_a"}
MODULES |= {"key_value_norm": "kv_norm", "key_value_up": "wkv_b", "out": "out"}
# The last layer's experts come after both indexers, so their weights do not matter.
IN_A_LAYER = {
    "pre_attention_norm.scale": "pre_self_attention_layer_norm/scale",
    "pre_mlp_norm.scale": "post_self_attention_layer_norm/scale",
    **{f"mlp.{ours}.kernel": f"mlp/{name}/kernel" for ours, name in (("gate", "wi_0"), ("up", "wi_1"), ("down", "wo"))},
    **{f"sparse_attention.indexer.{ours}": f"self_attention/indexer/{name}" for ours, name in MAXTEXT_NAMES.items()},
    **{
        f"sparse_attention.{ours}.{array}": f"self_attention/{name}/{array}"
        for ours, name in MODULES.items()
        for array in ("kernel", "scale")
    },
}


def run_maxtext(python: str, folder: Path) -> None:
    runs = []
    for stage, sparse in STAGES.items():
        outputs = {"run_name": stage, "base_output_directory": folder, "metrics_file": folder / f"{stage}.jsonl"}
        settings = BOTH | PEER_KEYS | outputs | {"indexer_sparse_training": sparse, "enable_tensorboard": False}
        runs += [] if outputs["metrics_file"].exists() else [[*arguments(**settings), *MAXTEXT_KEYS]]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | OFFLINE
    command = [*ISOLATED, str(Path(python).absolute()), "-c", DRIVER, json.dumps([runs, ROWS, LENGTH, VOCABULARY])]
    with (folder / "maxtext.log").open("w") as log:
        if runs and subprocess.call(command, cwd=folder, env=variables, stdout=log, stderr=log):
            sys.exit(f"MaxText failed. See {folder / 'maxtext.log'}.")


def our_loss(folder: Path, stage: str) -> float:
    built = program(initialize([None, *arguments(**BOTH, indexer_sparse_training=STAGES[stage])]))
    saved = ocp.PyTreeCheckpointer().restore(folder / stage / "checkpoints/0/items")["params"]
    flat = jax.tree_util.tree_leaves_with_path(saved)
    theirs = {jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(array) for path, array in flat}
    params = {name: np.zeros(each.shape, np.float32) for name, each in built.shapes.params.items()}
    params["embedding"] = next(array for path, array in theirs.items() if "token_embedder" in path)
    for name, suffix in IN_A_LAYER.items():
        if (stack := params.get(f"layers.{name}")) is not None:
            stack[...] = np.reshape([theirs[path] for path in sorted(theirs) if path.endswith(suffix)], stack.shape)
    tokens = np.array(json.loads((folder / "tokens.json").read_text()))[:, :-1]

    def loss(params: dict[str, jax.Array]) -> jax.Array:
        outputs = bind(built._trained_model, params)(tokens, keys=jax.random.split(jax.random.key(0), ROWS))
        return outputs.aux["indexer_loss"].values.sum() / tokens.size

    return float(jax.jit(loss)(params))


if __name__ == "__main__":
    folder = Path(sys.argv[2]).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    run_maxtext(sys.argv[1], folder)
    for stage in STAGES:
        record = json.loads((folder / f"{stage}.jsonl").read_text().splitlines()[0])
        print(f"{stage}: MaxText {record['learning/indexer_loss']:.6f}, ours {our_loss(folder, stage):.6f}", flush=True)
