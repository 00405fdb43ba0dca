"""The planner's fitted constants. `benchmarks/planner_accuracy.py --fit` finds them from published runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    # Sustained matmul rates in training. On GPUs they are shares of the best single matmul, and on TPUs of the peak.
    gpu_matmul: float = 0.77
    unthrottled_gpu_matmul: float = 0.855  # For GPUs whose clock holds under load.
    tpu_128_matmul: float = 0.798  # For matrix units of 128 x 128.
    tpu_256_matmul: float = 0.642  # For matrix units of 256 x 256.
    power_exponent: float = 1.08  # Speed goes as this power of a power limit.
    # The rates of other kernels, as shares of the matmul rate.
    attention: float = 0.58
    early_attention: float = 0.261  # For the first generation of flash kernels.
    grouped_matmul: float = 0.699
    # How many times data crosses HBM outside matmuls, forward and backward.
    activation_passes: float = 7.64  # For each activation.
    dispatch_passes: float = 51.5  # For tokens on their way to experts and back.
    cast_passes: float = 1.86  # What quantizing to 8 bits adds.
    launch_seconds: float = 0.000716  # The time of a layer and micro-batch that no smaller size removes, on a GPU.
    # The shares of transfers that no computation hides.
    tensor_exposed: float = 0.571
    expert_exposed: float = 0.186  # Where micro-batches take turns.
    overlap_sharpness: float = 10.7  # Work a and a transfer b that overlap take (a^n + b^n)^(1/n).
