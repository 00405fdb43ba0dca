"""plan and launch refuse what train refuses. In each case the expected message is that of train itself."""

import itertools
import re
import shutil
import subprocess
import sys

import jax
import pytest

from maxtext import launch, plan
from maxtext.errors import InputError
from maxtext.layers.stacks import stacks
from maxtext.parallel.rules import Rules
from maxtext.specs import runnable
from maxtext.specs.layout import layout
from maxtext.specs.model import model_spec
from tests.tools.test_launch import JOB, WHERE
from tests.utils.test_helpers import GOLDENS, TINY, arguments, run_arguments, text_settings, tiny_config, train

ON_H100S = "compile_topology=h100-8"
COMMANDS = {
    "plan": lambda words: plan.main([None, *words]),
    "xpk": lambda words: launch.main([None, *words, *WHERE, "--dry-run"]),
    "slurm": lambda words: launch.main([None, *words, "--slurm", "--dry-run"]),
}
EVERY, LAUNCH, SLURM = ("plan", "xpk", "slurm"), ("xpk", "slurm"), ("slurm",)
OURS, HUGGING_FACE = GOLDENS / "format1/run", GOLDENS / "replay/llama3/hf"
RAMP_UP = {"enable_rampup_batch_size": True, "per_device_batch_size_start": 1, "per_device_batch_size_increment": 1}
# Settings, in which HERE is the test's folder, and the commands that can see the mistake.
CASES = {
    "ramp-up": (RAMP_UP | {"rows_per_pass": 2}, EVERY),
    "half sequences": (RAMP_UP | {"per_device_batch_size_start": 0.5, "per_device_batch_size_increment": 0.5}, EVERY),
    "no weights": ({"load_parameters_path": "HERE/absent"}, SLURM),
    "no state": ({"load_full_state_path": "HERE/absent"}, SLURM),
    "no checkpoint in it": ({"load_parameters_path": "HERE"}, EVERY),
    "other weights": ({"load_parameters_path": OURS, "base_mlp_dim": 40}, EVERY),
    "other state": ({"load_full_state_path": OURS, "base_mlp_dim": 40}, EVERY),
    "other Hugging Face model": ({"load_parameters_path": HUGGING_FACE}, EVERY),
    "a run's name": ({"base_output_directory": OURS.parent, "enable_checkpointing": False}, EVERY),
    "no task": ({"eval_tasks": "a=HERE/absent.jsonl"}, SLURM),
    "bad task": ({"eval_tasks": f"a={OURS.parent}/text0.jsonl"}, EVERY),
    "no set": ({"eval_sets": "a=HERE/absent.jsonl"}, SLURM),
    "no data": ({"grain_train_files": "HERE/absent*"}, SLURM),
    "no held-out data": ({"grain_eval_files": "HERE/absent", "eval_interval": 2}, SLURM),
    "no such field": ({"train_data_columns": "body"}, LAUNCH),
    "small vocabulary": ({"vocab_size": 64}, LAUNCH),
}


def refusal(action, *words, **settings):
    with pytest.raises(InputError) as caught:
        action(*words, **settings)
    return str(caught.value)


@pytest.mark.parametrize("case", CASES)
def test_the_refusal_is_trains(case, tmp_path):
    settings, seeing = CASES[case]
    settings = text_settings(tmp_path) | {x: str(value).replace("HERE", str(tmp_path)) for x, value in settings.items()}
    settings["compile_topology"] = "a100-40gb-1"  # As many devices as train has here.
    words = run_arguments(tmp_path, **settings)
    said = {name: refusal(COMMANDS[name], words) for name in seeing}
    for name in COMMANDS.keys() - said.keys():
        COMMANDS[name](words)
    expected = refusal(train, tmp_path, **settings)
    if seeing == SLURM:
        expected += " If only the nodes will have it, add --ignore-missing."
        COMMANDS["slurm"]([*words, "--ignore-missing"])
    assert said == dict.fromkeys(seeing, expected)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("document_streams=5", "must divide the batch of 32"),
        ("profiler=xplane skip_first_n_steps_for_profiler=6", "no step to trace"),
        ("num_slices=2", "the devices form 1"),
        ("tokenizer_type=sentencepiece eval_tasks=a=gs://bucket/a.jsonl", "needs tokenizer_path"),
    ],
)
def test_what_train_finds_only_on_its_devices(setting, message, tmp_path):
    words = [*run_arguments(tmp_path, **text_settings(tmp_path)), ON_H100S, *setting.split()]
    assert all(message in refusal(command, words) for command in COMMANDS.values())


def test_a_runs_own_checkpoint_goes_first_and_must_suit_it(tmp_path):
    shutil.copytree(OURS, tmp_path / "run")
    same = text_settings(tmp_path) | {"grain_train_files": OURS.parent / "text0.jsonl"}
    same |= {"base_emb_dim": 8, "base_mlp_dim": 8, "head_dim": 2, "compile_topology": "h100-1"}

    def launched(**settings):
        given = {key: value for key, value in (TINY | same | settings).items() if value is not None}
        COMMANDS["slurm"](run_arguments(tmp_path, *arguments(**given)))

    launched(load_parameters_path=tmp_path / "absent")
    assert "which has base_mlp_dim=8 (here 16)" in refusal(launched, base_mlp_dim=16)
    assert "These changed: grain_train_files" in refusal(launched, **text_settings(tmp_path, seed=1))
    assert "(was 4, is 32)" in refusal(launched, compile_topology="h100-8")
    launched(compile_topology="h100-8", allow_data_change=True)
    assert "has trained on" in refusal(launched, skip_batches="1")
    assert "is a run already" in refusal(launched, anneal_tokens=512, load_full_state_path=OURS, steps=None)


@pytest.mark.parametrize(
    ("topology", "recipe", "problem"),
    [
        ("h100-8", "te_mxfp8", "capability 10.0, and the h100 has 9.0"),
        ("h200-8", "te_nvfp4", "capability 10.0"),
        ("a100-40gb-8", "te_fp8_currentscaling", "capability 8.9"),
        ("h100-8", "te_fp8_delayedscaling", None),
        ("b200-8", "te_nvfp4", None),
    ],
)
def test_a_recipe_needs_a_gpu_that_has_it(topology, recipe, problem):
    words = [*JOB, f"compile_topology={topology}", f"quantization={recipe}"]
    for command in COMMANDS.values():
        if problem:
            assert problem in refusal(command, words)
        else:
            command(words)
    assert "needs NVIDIA GPUs" in refusal(COMMANDS["plan"], [*JOB, "compile_topology=v5p-8", words[-1], "--search"])


def test_a_search_offers_only_layouts_that_suit_the_ramp_up(capsys):
    ramp_up = RAMP_UP | {"per_device_batch_size_start": 0.5, "per_device_batch_size_increment": 0.5}
    plan.main([None, *JOB, ON_H100S, *arguments(**ramp_up), "--search"])
    layouts = re.findall(r"^(\w+ \d.*?)  +1 x 1", capsys.readouterr().out, re.MULTILINE)
    assert layouts and all("tensor" in each or "context" in each for each in layouts)  # Only they split a sequence.


def test_matrices_are_refused_exactly_where_the_sharding_rules_cannot_split_them():
    def passes(check, *words):
        try:
            check(*words)
        except InputError:
            return False
        return True

    def shard(config):
        found = layout(config, 8, 1)
        rules = Rules(jax.sharding.AbstractMesh(tuple(found.sizes.values()), found.axes))
        weights = [entry.sizes for part in stacks(model_spec(config)).values() for entry in part.entries.values()]
        for sizes in [{"vocab": config.vocab_size, "embed": config.emb_dim}, *weights]:
            rules.weight("w", tuple(sizes.values()), tuple(sizes), config.shard_optimizer_over_data)

    base, verdicts = tiny_config(), []
    meshes = [{}, {"ici_tensor_parallelism": 2}, {"ici_data_parallelism": 4}]
    meshes += [meshes[2] | {"shard_optimizer_over_data": True}]
    for mesh, width, hidden in itertools.product(meshes, (32, 36, 34), (48, 44, 42)):
        config = base.model_copy(update=mesh | {"base_emb_dim": width, "base_mlp_dim": hidden})
        verdicts.append(passes(shard, config))
        assert passes(runnable.check, config, None, 8, 1) == verdicts[-1], (mesh, width, hidden)
    assert 5 < sum(verdicts) < len(verdicts) - 5


def test_no_jax_is_loaded(tmp_path):
    (tmp_path / "task.jsonl").write_text('{"context": "a", "choices": ["b", "c"], "answer": 0}\n')
    settings = text_settings(tmp_path) | {"eval_tasks": f"a={tmp_path}/task.jsonl"}
    settings |= {"base_emb_dim": 8, "base_mlp_dim": 8, "head_dim": 2}
    words = [*run_arguments(tmp_path, **settings, load_parameters_path=OURS), ON_H100S, "--slurm", "--dry-run"]
    code = "import sys; from maxtext import launch; launch.main(sys.argv); assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, *words], check=True)
