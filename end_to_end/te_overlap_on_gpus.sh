#!/usr/bin/env bash
# Trains on two GPUs with Transformer Engine's overlap off and on. It needs the te extra.
# Expected: the losses agree to 1%, and "on" is faster.
set -euo pipefail
folder=$(mktemp -d)
for overlap in disabled full; do
  CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0,1} python -m maxtext.train base.yml run_name=$overlap base_output_directory="$folder" steps=30 \
    hardware=gpu_multiprocess ici_tensor_sequence_parallelism=2 quantization=te_no_quant te_comm_gemm_overlap=$overlap \
    base_emb_dim=4096 base_mlp_dim=14336 base_num_decoder_layers=4 max_target_length=8192 per_device_batch_size=1 \
    enable_checkpointing=false metrics_file="$folder/$overlap.jsonl" "$@"
done
python - "$folder" <<'END'
import json, statistics, sys

off, on = ([json.loads(line) for line in open(f"{sys.argv[1]}/{name}.jsonl")] for name in ("disabled", "full"))
gap = max(abs(b["learning/loss"] / a["learning/loss"] - 1) for a, b in zip(off, on, strict=True))
seconds = [statistics.median(row["perf/step_time_seconds"] for row in run[5:]) for run in (off, on)]
print(f"largest gap in the loss: {gap:.2%}; overlap is {seconds[0] / seconds[1]:.3f} times as fast")
sys.exit(gap > 0.01)
END
