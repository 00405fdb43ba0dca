import json
import math
import re
import zipfile

import jax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from maxtext.errors import InputError, RunError
from maxtext.kernels.grouped_matmul import grouped_matmul
from maxtext.specs.hardware import topology
from maxtext.specs.model import model_spec
from maxtext.specs.tuning import tune
from maxtext.trainers.pre_train import ahead_of_time
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.train_compile import main
from tests.utils.test_helpers import TINY, arguments, maths, tiny_config, train

SMALL = {
    "base_emb_dim": 512,
    "base_mlp_dim": 768,
    "base_num_decoder_layers": 3,
    "base_num_query_heads": 2,
    "base_num_kv_heads": 1,
    "vocab_size": 2**17,
    "max_target_length": 1024,
    "per_device_batch_size": 16,
    "compile_topology": "v5e-4",
}


def compile_job(folder, **settings):
    main([None, "base.yml", *arguments(**{"report_file": folder / "report.json"} | settings)])
    return json.loads((folder / "report.json").read_text())


@pytest.fixture
def compiled_programs(monkeypatch):
    programs, original = [], Program.compile
    monkeypatch.setattr(Program, "compile", lambda *inputs: programs.append(original(*inputs)) or programs[-1])
    return programs


@pytest.mark.needs_libtpu
def test_a_tpu_step_has_splash_and_sharded_weights_and_never_all_logits(tmp_path, compiled_programs, capsys):
    report = compile_job(tmp_path, **SMALL, remat_policy="full", max_segments_per_seq=4, attn_logits_soft_cap=50)
    (compiled,) = compiled_programs
    text = compiled.as_text()
    assert all(re.search(f"%splash_mha_{part}.* custom-call", text) for part in ("fwd", "dq", "dkv"))

    state_bytes = 3 * 4 * report["parameters"]
    assert compiled.memory_analysis().argument_size_in_bytes < 1.01 * state_bytes / 4
    for name, sharding in compiled.input_shardings[0][0].params.items():
        assert sharding.is_fully_replicated == name.endswith("norm.scale"), name

    largest = max(math.prod(map(int, sides.split(","))) for sides in re.findall(r"\b(?:bf16|f32)\[([\d,]+)\]", text))
    assert largest <= 16 * 1024 * 2**17 / 8

    moved = {(each["kind"], each["axes"]): each["bytes"] for each in report["collectives"]}
    layer, head = 512 * (768 + 3 * 768), 512 * 2**17
    assert moved["all-gather", "fsdp"] == pytest.approx(2 * (2 * 3 * layer + head), rel=0.03)  # In bfloat16.
    assert report["fits"]
    assert report["weight_bytes_per_device"] == pytest.approx(report["parameters"], rel=0.01)
    assert report["peak_bytes_per_device"] == pytest.approx(compiled.memory_analysis().peak_memory_in_bytes, rel=0.05)
    assert "of 16.00 GiB" in capsys.readouterr().out


@pytest.mark.needs_libtpu
@pytest.mark.parametrize("name", ["v5p-8", "v6e-1", "tpu7x-2"])
def test_the_compiled_expert_matmul_is_never_dense(name):
    device = ahead_of_time.described_devices(topology(name), 1)[0]
    config = tiny_config(num_experts=32)
    tuning, sharding = tune(config, model_spec(config), device.platform), NamedSharding(Mesh([device], "x"), P())

    def gradients(x, weights, sizes):
        return jax.grad(lambda *both: (grouped_matmul(*both, sizes, tuning) ** 2).sum(), (0, 1))(x, weights)

    arrays = ((1024, 256), "bfloat16"), ((32, 256, 256), "bfloat16"), ((32,), "int32")
    compiled = jax.jit(gradients).lower(*(jax.ShapeDtypeStruct(*a, sharding=sharding) for a in arrays)).compile()
    assert compiled.as_text().count('custom_call_target="tpu_custom_call"') == 3
    assert compiled.cost_analysis()["flops"] < 1.5 * 3 * 2 * 1024 * 256 * 256


@pytest.mark.needs_libtpu
def test_offloading_moves_activations_and_optimizer_state_to_the_host(tmp_path, compiled_programs):
    offload = {"remat_policy": "custom", "decoder_layer_input": "offload", "context": "offload"}
    small = SMALL | {"vocab_size": 512, "per_device_batch_size": 1, "compile_topology": "v5e-1"}
    report = compile_job(tmp_path, **small, **offload, optimizer_memory_host_offload=True)
    assert report["optimizer_bytes_per_device"] < 100
    # The compiler can put the smaller activation in the buffer of a moment that it has fetched.
    assert report["host_bytes_per_device"] >= 8 * report["parameters"] + 3 * 1024 * 512 * 2
    on_host = re.findall(r"(bf16\[[\d,]*\])\{[^}]*S\(5\)", compiled_programs[0].as_text())
    assert {"bf16[3,1,1024,512]", "bf16[3,1,2,1024,128]"} <= set(on_host)


@pytest.mark.needs_libtpu
@pytest.mark.parametrize(
    ("settings", "tip"),
    [
        ({"model_name": "llama2-70b"}, "a larger compile_topology"),
        (SMALL | {"remat_policy": "none", "base_num_decoder_layers": 999, "vocab_size": 512}, "remat_policy=full"),
    ],
)
def test_a_job_that_does_not_fit_fails_with_advice(settings, tip, tmp_path):
    with pytest.raises(RunError, match=f"(?s)does not fit.*{tip}"):
        compile_job(tmp_path, **{"compile_topology": "v5e-4"} | settings, compiled_trainstep_file=tmp_path / "step")
    report = json.loads((tmp_path / "report.json").read_text())
    assert not report["fits"]
    assert report["peak_bytes_per_device"] > 16 * 2**30
    assert not (tmp_path / "step").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Set compile_topology"),
        ({"compile_topology": "v5p-7"}, "v5p-8"),
        ({"compile_topology": "v5p-8", "ici_fsdp_parallelism": 3}, "ici_fsdp_parallelism=3 must multiply to 4"),
        ({"compile_topology": "a3", "compile_topology_num_slices": 10**6}, "limit"),
        ({"compile_topology": "v5p-8", "report_file": "report.txt"}, "report_file"),
        ({"compile_topology": "v5p-8", "compiled_trainstep_file": "/dev/null/step"}, "compiled_trainstep_file"),
        (TINY | {"hardware": "cpu", "compile_xla_flags": "--xla_no_such=1"}, "compile_xla_flags.*xla_no_such"),
    ],
)
def test_bad_settings(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        compile_job(tmp_path, **settings)


@pytest.mark.parametrize(("name", "extra"), [("v5e-4", "tpu"), ("h100-8", "cuda13")])
def test_a_missing_compiler_gets_the_install_command(name, extra, monkeypatch):
    from maxtext.runtime import topologies

    monkeypatch.setattr(topologies, "find_spec", lambda name: None)
    monkeypatch.setattr(topologies, "_cuda_plugins", list)
    monkeypatch.setattr(topologies.sys, "platform", "linux")
    with pytest.raises(InputError, match=rf"pip install 'jax\[{extra}\]"):
        ahead_of_time.described_devices(topology(name), 1)
    monkeypatch.setattr(topologies.sys, "platform", "darwin")
    with pytest.raises(InputError, match="need Linux"):
        ahead_of_time.described_devices(topology(name), 1)


def test_train_loads_the_compiled_step_and_refuses_another(tmp_path, compiled_programs):
    file = tmp_path / "step.zip"
    local = {"hardware": "cpu", "enable_checkpointing": False, "compiled_trainstep_file": file}
    main([None, *arguments(**TINY | local, report_file=tmp_path / "report.html")])
    assert "Peak memory a device" in (tmp_path / "report.html").read_text()
    local |= {"learning_rate": 0.02, "init_weights_seed": 1}  # Arguments of the step.
    loaded = train(tmp_path, **local)
    assert len(compiled_programs) == 1
    assert maths(loaded) == maths(train(tmp_path, **local | {"compiled_trainstep_file": ""}))

    with pytest.raises(InputError, match=r"adam_b1=0.9 \(here 0.5\)"):
        train(tmp_path, **local, adam_b1=0.5)
    with zipfile.ZipFile(file) as archive:
        made_for, executable = json.loads(archive.read("made_for.json")), archive.read("executable")
    for key, value in (("jax version", "0.1"), ("chip", "v5p"), ("mesh", "fsdp 4")):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("made_for.json", json.dumps(made_for | {key: value}))
            archive.writestr("executable", executable)
        with pytest.raises(InputError, match=f"{key}={value}"):
            train(tmp_path, **local)
    file.write_bytes(file.read_bytes()[:999])
    with pytest.raises(InputError, match="damaged"):
        train(tmp_path, **local)
