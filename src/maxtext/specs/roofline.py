"""The least time that a step can take on a chip, from its FLOPs and the bytes that it moves."""

from maxtext.specs.hardware import Chip


def least_seconds(chip: Chip, model_flops: float, memory_bytes: float, network_bytes: float) -> dict[str, float]:
    """Returns one device's seconds for the model's FLOPs, the bytes outside matmuls, and the bytes between nodes."""
    return {
        "matmuls": model_flops / (1e12 * chip.best_matmul * chip.bf16_tflops),
        "memory": memory_bytes / (1e9 * chip.hbm_gb_per_s),
        "network": network_bytes / (1e9 * chip.scale_out_gb_per_s),
    }


def mfu_ceiling(chip: Chip, seconds: dict[str, float]) -> float:
    """Returns the MFU of a step that recomputes nothing, never waits for a launch, and overlaps its transfers."""
    return chip.best_matmul * seconds["matmuls"] / max(seconds["matmuls"] + seconds["memory"], seconds["network"])
