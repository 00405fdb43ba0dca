import numpy as np
import pytest

from maxtext import Job, export
from maxtext.errors import InputError
from maxtext.specs import mup
from maxtext.specs.groups import groups_of
from maxtext.specs.model import model_spec
from tests.utils.test_helpers import TINY, tiny_config
from tests.utils.widths import BASE, MUON, ROUTED, at_width, check_coordinates


@pytest.mark.parametrize("settings", [{}, {"logits_via_embedding": True, "scale_embedding": True}, ROUTED | MUON])
def test_at_the_base_width_it_is_the_standard_run(settings):
    ours, standard = (tiny_config(**at_width(BASE, kind), **settings) for kind in ("mup", "standard"))
    assert model_spec(ours) == model_spec(standard)
    assert groups_of(ours, model_spec(ours)) == groups_of(standard, model_spec(standard))
    assert not mup.initial_factors(model_spec(ours))


@pytest.mark.parametrize(
    ("settings", "hidden", "router"),
    [({}, 1 / 4, 1 / 4), ({"opt_type": "muon"}, 1, 1 / 2), (MUON, 1 / 2, 1 / 4)],
)
def test_the_rules_at_four_times_the_width(settings, hidden, router):
    config = tiny_config(**at_width(4 * BASE), **ROUTED, **settings)
    spec = model_spec(config)
    groups, first = groups_of(config, spec), mup.initial_factors(spec)
    names = "layers.moe.experts.down_kernel", "layers.moe.router.kernel", "head", "embedding", "final_norm.scale"
    assert [groups.rate(name) for name in names] == [hidden, router, 1, 1, 1]
    assert [groups.rate(name) * groups.decay(name) for name in names] == [1] * 5
    assert [first.get(name, 1) for name in names] == [1, 1 / 2, 2, 1, 1]
    assert spec.scales.logits == 1 / 4


def test_scores_are_divided_by_the_growth_of_a_head():
    config = tiny_config(**at_width(4 * BASE) | {"head_dim": 64, "mup_base_head_dim": 16, "fold_query_scale": False})
    assert model_spec(config).scales.query == pytest.approx(16**-0.5 / 4)


@pytest.mark.slow
def test_activations_keep_their_size_over_eight_times_the_width():
    """end_to_end/test_mup.py has the other models and optimizers."""
    check_coordinates()


def test_an_export_folds_the_multipliers_in(tmp_path):
    wide = at_width(4 * BASE) | {"mup_base_head_dim": 8, "logits_via_embedding": True, "steps": 2}
    with Job(**TINY | wide, base_output_directory=tmp_path, run_name="run") as job:
        list(job)
        ours = job.logits([[1, 2, 3, 4]])
    export.main([None, tmp_path / "run", tmp_path / "hf"])
    loaded = {"model_name": tmp_path / "hf", "load_parameters_path": tmp_path / "hf", "dtype": "float32"}
    with Job(**loaded, max_target_length=32, base_output_directory=tmp_path, enable_checkpointing=False) as job:
        assert job.config.parametrization == "standard"
        np.testing.assert_allclose(job.logits([[1, 2, 3, 4]]), ours, atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"mup_base_emb_dim": 16, "opt_type": "sgd"}])
def test_what_has_no_rules_is_refused(settings):
    with pytest.raises(InputError, match="parametrization=mup"):
        tiny_config(parametrization="mup", **settings)
