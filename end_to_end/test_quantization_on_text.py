"""8-bit training ends within 2% of bfloat16's held-out loss. Set TOKENS to a file of uint16 ids of real text."""

import os
from pathlib import Path

import pytest

from benchmarks.text_runs import held_out_losses


def final_loss(settings):
    losses = held_out_losses(Path(os.environ["TOKENS"]), f"dtype=bfloat16 learning_rate=0.015 {settings}")
    print(settings or "bfloat16", losses[max(losses)])
    return losses[max(losses)]


@pytest.mark.optimized
@pytest.mark.needs_variable("TOKENS")
@pytest.mark.on_request("trains four models on real text")
def test_held_out_loss():
    plain = final_loss("")
    for name in ("int8", "fp8", "fp8_full"):
        loss = final_loss(f"quantization={name}")
        assert loss != plain and loss == pytest.approx(plain, rel=0.02)
