"""Decides how attention over chosen entries is computed. The kernels and the planner both read this."""

# With at most this many entries for each one that is chosen, computing every logit is faster than gathering.
MASKED_UP_TO = {"cpu": 8, "gpu": 4, "tpu": 4}


def gathers_entries(entries: int, chosen: int, platform: str) -> bool:
    """Returns whether each query gathers its chosen entries. Otherwise it computes all logits and masks them."""
    return entries > MASKED_UP_TO[platform] * chosen
