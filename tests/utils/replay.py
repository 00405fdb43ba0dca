"""Prints, one a line, the settings with which `maxtext.train base.yml` replays a PyTorch run.

They are for one device, or under DiLoCo for one a replica (JAX_NUM_CPU_DEVICES).
Usage: python tests/utils/replay.py CASE, where CASE is a folder in the format of tests/goldens/replay/.
"""

import json
import re
import sys
from pathlib import Path

from maxtext.configs.pyconfig import initialize
from maxtext.convert.huggingface.families.catalogue import FAMILIES
from maxtext.specs.model import model_spec
from maxtext.specs.names import weight_names


def settings(case):
    case = Path(case).absolute()
    run = json.loads((case / "run.json").read_text())
    data, optimizer, schedule = run["data"], run["optimizer"], run["schedule"]
    diloco = run.get("diloco") or {}
    rows = run["global_batch_size"] // run["micro_batches"] // diloco.get("replicas", 1)
    values = {
        "model_name": case / "hf",
        "load_parameters_path": case / "hf",
        "conventions": "huggingface" if run["produced_by"]["library"] == "transformers" else "olmo_core",
        "dtype": run["dtype"],
        "matmul_precision": "highest",
        "enable_checkpointing": False,
        "dataset_type": "olmo_grain",
        "olmo_train_files": case / data["file"],
        "olmo_token_dtype": data["token_dtype"],
        "eos_token_id": data["eos_token_id"],
        "olmo_data_parallel_ranks": run["data_parallel_ranks"],
        "enable_data_shuffling": data["shuffle"],
        "max_target_length": run["sequence_length"],
        "per_device_batch_size": rows,
        "gradient_accumulation_steps": run["micro_batches"],
        "steps": run["steps"],
        "z_loss_multiplier": run["loss"]["z_loss_weight"],
        "opt_type": optimizer["name"],
        "adam_b1": optimizer["b1"],
        "adam_b2": optimizer["b2"],
        "adam_eps": optimizer["eps"],
        "adam_weight_decay": optimizer["weight_decay"],
        "adamw_mask": json.dumps(_undecayed_paths(case, optimizer["no_decay_tensors"]), separators=(",", ":")),
        "gradient_clipping_threshold": optimizer["clip_norm"] or 0,
        "lr_schedule_form": "olmo_core",
        "lr_schedule_type": schedule["kind"],
        "learning_rate": schedule["peak_learning_rate"],
        "learning_rate_schedule_steps": schedule["total_steps"],
        "warmup_steps": schedule["warmup_steps"],
    }
    if optimizer["name"] == "schedule_free_adamw":
        values |= {f"schedule_free_{name}": optimizer[name] for name in ("variant", "r", "weight_lr_power")}
    else:
        values["lr_schedule_first_step"] = 1
    if diloco:
        values |= {
            "enable_diloco": True,
            "ici_diloco_parallelism": diloco["replicas"],
            "diloco_sync_period": diloco["sync_period"],
            "diloco_outer_lr": diloco["outer_learning_rate"],
            "diloco_outer_momentum": diloco["outer_momentum"],
        }
    if schedule["kind"] != "constant":
        values["learning_rate_final_fraction"] = schedule.get("final_fraction", 0)
    if schedule["kind"] == "wsd":
        values["wsd_decay_steps"] = schedule["decay_steps"]
    values["olmo_apply_ngram_filter"] = bool(data["instance_filter"])
    values |= {f"olmo_ngram_{name}": limit for name, limit in (data["instance_filter"] or {}).items()}
    if evaluation := run["eval"]:
        values["olmo_ppl_eval_files"] = ",".join(f"{name}={case / path}" for name, path in evaluation["sets"].items())
        values["olmo_ppl_eval_interval"] = evaluation["after_step"] + 1
    if router := run["router"]:
        values |= {
            "load_balance_form": {"hf_pooled": "huggingface"}.get(router["load_balancing"], router["load_balancing"]),
            "load_balance_loss_weight": router["load_balancing_weight"],
            "load_balance_group_seqs": rows,
            "router_z_loss_weight": router["z_loss_weight"],
            "olmoe3_router_metrics": router["load_balancing"].startswith("olmo"),
        }
    if router and (emo := router.get("emo")):
        values |= {f"emo_{which}_document_expert_pool": emo[f"{which}_pool"] for which in ("min", "max", "eval")}
        values["emo_eos_rule"] = "ends" if emo["eos_belongs_to"] == "the document it ends" else "opens"
    return [f"{key}={value}" for key, value in values.items()]


def _usual_name(tensor):
    """Returns the name that most families give a tensor, which Mixtral and OLMoE3 spell in their own way."""
    for family in ("mixtral", "olmo3moe"):
        for own, usual in FAMILIES[family].tensors.items():
            tensor = tensor.replace(own, usual)
    return tensor


def _undecayed_paths(case, tensors):
    names = weight_names(model_spec(initialize([None, f"model_name={case / 'hf'}"]))).values()
    exempt = {re.sub(r"\.\d+\.", ".0.", _usual_name(tensor)) for tensor in tensors}
    return sorted({name.maxtext for name in names if name.huggingface.format(layer=0, expert=0) in exempt})


if __name__ == "__main__":
    print(*settings(sys.argv[1]), sep="\n")
