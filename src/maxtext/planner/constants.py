"""The planner's fitted constants. `benchmarks/planner_accuracy.py --fit` finds them from published runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    gpu_matmul: float = 0.77  # Sustained in training, as a share of the best single product,
    unthrottled_gpu_matmul: float = 0.855  # and the same where the clock holds under load.
    tpu_128_matmul: float = 0.798  # As a share of the peak, with matrix units of 128 x 128,
    tpu_256_matmul: float = 0.642  # and of 256 x 256.
    power_exponent: float = 1.08  # Speed goes as this power of a power limit.
    attention: float = 0.58  # The rate of attention's kernels, as a share of the matmul rate.
    early_attention: float = 0.261  # The same for the first generation of flash kernels.
    grouped_matmul: float = 0.699  # The same for the experts' products.
    activation_passes: float = 7.64  # Times that each activation crosses HBM outside products, forward and backward.
    dispatch_passes: float = 51.5  # The same for tokens on their way to experts and back.
    cast_passes: float = 1.86  # What rounding to 8 bits adds.
    launch_seconds: float = 0.000716  # The time of a layer and micro-batch that no smaller size removes, on a GPU.
    tensor_exposed: float = 0.571  # The share of tensor parallelism's transfers that nothing hides.
    expert_exposed: float = 0.186  # The same for expert parallelism, where micro-batches take turns.
    overlap_sharpness: float = 10.7  # Work a and a transfer b side by side take (a^n + b^n)^(1/n).
