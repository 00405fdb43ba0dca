"""Finds the settings of a model that an objective runs beside the trained one, such as a teacher."""

from maxtext.checkpoint import manifest, record, suitability
from maxtext.configs import pyconfig
from maxtext.configs.files import Setting
from maxtext.configs.schema import Config
from maxtext.convert.huggingface.config_json import MODEL_KEYS
from maxtext.errors import InputError
from maxtext.specs.model import model_spec


def frozen_config(config: Config, name: str, source: str) -> Config:
    """Returns the job's settings with the architecture of the model at `source`, which then runs on the job's mesh."""
    if record.is_hugging_face(source):
        theirs, _ = pyconfig.resolve({"model_name": Setting(source, f"of the frozen model {name}")})
    else:
        path = suitability.find(f"the frozen model {name}", source)
        if path.name not in source.rstrip("/").removesuffix("/items").split("/")[-1:]:
            raise InputError(
                f"The frozen model {name} must be one step, so that a resumed run gets the same weights. Give {path}."
            )
        saved = manifest.read(path, config.plugins)
        saved.check_plugins()
        theirs = saved.config
    changes = {key: getattr(theirs, key) for key in MODEL_KEYS if key in Config.model_fields}
    # It is never trained, so the keys that name the trained model's weights, or add to its loss, do not apply.
    untrained = {
        "adamw_mask": (),
        "learning_rate_multipliers": {},
        "trainable_parameters_mask": (),
        "use_qk_clip": False,
    }
    frozen = config.updated(changes | untrained | {"objective": "cross_entropy", "mtp_num_layers": 0})
    if model_spec(frozen).vocab_size < config.vocab_size:
        raise InputError(f"The frozen model {name} has {theirs.vocab_size} ids, fewer than vocab_size. Use another.")
    return frozen
