"""The planner's fitted constants. `benchmarks/planner_accuracy.py --fit` finds them from published runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    gpu_matmul: float = 0.769  # Sustained in training, as a share of the best single product,
    unthrottled_gpu_matmul: float = 0.827  # and the same where the clock holds under load.
    tpu_128_matmul: float = 0.832  # As a share of the peak, with matrix units of 128 x 128,
    tpu_256_matmul: float = 0.732  # and of 256 x 256.
    power_exponent: float = 0.757  # Speed goes as this power of a power limit.
    attention: float = 0.423  # The rate of attention's kernels, as a share of the matmul rate.
    grouped_matmul: float = 0.635  # The same for the experts' products.
    activation_passes: float = 9.93  # Times that each activation crosses HBM outside products, forward and backward.
    dispatch_passes: float = 42.9  # The same for tokens on their way to experts and back.
    cast_passes: float = 1.42  # What rounding to 8 bits adds.
    launch_seconds: float = 0.000299  # The time of a layer and micro-batch that no smaller size removes, on a GPU.
    tensor_exposed: float = 0.597  # The share of tensor parallelism's transfers that nothing hides.
    expert_exposed: float = 0.166  # The same for expert parallelism, where micro-batches take turns.
    overlap_sharpness: float = 9.61  # Work a and a transfer b side by side take (a^n + b^n)^(1/n).
