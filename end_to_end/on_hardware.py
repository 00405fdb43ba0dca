"""Checks a real cluster: a run that is stopped and resumed must learn, and repeat an uninterrupted run's losses.

    python end_to_end/on_hardware.py PLATFORM OUTPUT_DIRECTORY [key=value ...]

Run it on every host. The shell scripts beside it give the settings of a TPU slice, two slices and a GPU node.
"""

import json
import sys

import jax

from maxtext.runtime import peers
from maxtext.storage.paths import user_path
from maxtext.trainers.pre_train.train import main

SETTINGS = (
    "base_emb_dim=512 base_mlp_dim=2048 base_num_decoder_layers=4 base_num_query_heads=4 base_num_kv_heads=4 "
    "vocab_size=1024 max_target_length=256 per_device_batch_size=1 learning_rate=1e-3 learning_rate_schedule_steps=40"
)


def losses(folder, name, stops, settings):
    for steps in stops:
        outputs = [f"base_output_directory={folder}", f"run_name={name}", f"metrics_file={folder}/{name}.jsonl"]
        main([None, "base.yml", *SETTINGS.split(), *outputs, f"steps={steps}", *settings])
    return [json.loads(line)["learning/loss"] for line in user_path(f"{folder}/{name}.jsonl").read_text().splitlines()]


if __name__ == "__main__":
    platform, folder, *settings = sys.argv[1:]
    whole, parts = (losses(folder, *run, settings) for run in (("whole", [40]), ("parts", [17, 40])))
    peers.gather(None)
    assert jax.default_backend() == platform, f"this ran on {jax.default_backend()}"
    assert len(whole) == 40 and whole[-1] < whole[0] - 0.3, f"the loss went from {whole[0]} to {whole[-1]}"
    gap = max(abs(a - b) for a, b in zip(whole, parts, strict=True))
    assert gap <= (0.02 if platform == "gpu" else 0), f"the resumed run differs by {gap}"  # A GPU adds in any order.
    print(f"passed on {jax.device_count()} devices of {jax.process_count()} hosts")
