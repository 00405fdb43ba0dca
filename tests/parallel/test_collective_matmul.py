import re
from types import SimpleNamespace

import jax
import pytest

from maxtext.layers.mlp.spec import Mlp
from maxtext.models.declared import Declared
from maxtext.models.weights import bind, declared
from maxtext.runtime.topologies import described_devices
from maxtext.specs.hardware import topology
from maxtext.trainers.pre_train.program import Program
from tests.utils.test_helpers import tiny_config


def overlapped_permutes(hlo):
    """Returns, for each permute, whether the schedule has a matmul between its start and its end."""
    bodies = dict(re.findall(r"^%([\w.\-]+) [^\n]*\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL))

    def multiplies(text):
        return " convolution(" in text or any(
            multiplies(bodies[name]) for name in re.findall(r"calls=%([\w.\-]+)", text)
        )

    names = re.findall(r"%([\w.\-]+) = [^\n]* collective-permute-start\(", hlo)
    spans = (
        re.search(rf"(?s)%{re.escape(name)} = .*?collective-permute-done\([^\n]*%{re.escape(name)}\)", hlo)
        for name in names
    )
    return [multiplies(span[0]) for span in spans]


@pytest.mark.needs_libtpu
def test_most_of_the_rings_permutes_overlap_a_matmul_on_v6e():
    sizes = {"base_emb_dim": 1024, "base_mlp_dim": 4096, "max_target_length": 2048, "dtype": "bfloat16"}
    config = tiny_config(**sizes, ici_tensor_sequence_parallelism=4, use_collective_matmul=True)
    built = Program(config, described_devices(topology("v6e-4"), 1), 1)
    rules, mlp = built.rules, Declared(built.spec, Mlp(built.spec).table)
    params = {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=rules.weight(name, x.shape, x.logical_axes))
        for name, x in declared(mlp).items()
    }
    x = jax.ShapeDtypeStruct((1, 2048, 1024), "bfloat16", sharding=rules.sharding(*rules.stream))
    gradients = jax.jit(
        jax.grad(
            lambda params, x: (
                Mlp(built.spec).forward(bind(mlp, params), x, SimpleNamespace(target=built.model.target)) ** 2
            ).sum(),
            (0, 1),
        )
    )
    text = built.compile(gradients.lower(params, x)).as_text()
    overlapped = overlapped_permutes(text)
    print(sum(overlapped), "of", len(overlapped))
    assert len(overlapped) == 4 * 3  # Two rings each way.
    assert sum(overlapped) >= 9
    assert not re.search(r" (all-gather|reduce-scatter)(-start)?\(", text)
