"""DiLoCo over two tpu7x slices compiles, in at most 90% of the memory that MaxText 0.2.7 needs for the same job."""

import json

import pytest

from maxtext.trainers.pre_train.train_compile import main

SETTINGS = "compile_topology_num_slices=2 ici_fsdp_parallelism=-1 dcn_diloco_parallelism=2 enable_diloco=true"


@pytest.mark.needs_libtpu
@pytest.mark.parametrize(
    ("model", "topology", "maxtext_gib"), [("qwen3-30b-a3b", "tpu7x-16", 63.63), ("gemma2-2b", "tpu7x-8", 33.08)]
)
def test_peak_memory(model, topology, maxtext_gib, tmp_path):
    job = [f"model_name={model}", f"compile_topology={topology}", "remat_policy=full", *SETTINGS.split()]
    main([None, "base.yml", *job, f"compiled_trainstep_file={tmp_path}/step", f"report_file={tmp_path}/report.json"])
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["peak_bytes_per_device"] <= 0.9 * maxtext_gib * 2**30
    assert (tmp_path / "step").stat().st_size > 2**20
    between = [each for each in report["collectives"] if "diloco" in each["axes"]]
    assert sum(each["bytes"] for each in between if "in a sync" not in each["axes"]) < 2**14
    assert any("in a sync" in each["axes"] for each in between)
