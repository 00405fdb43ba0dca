"""Opens the model that is to grow: one of our checkpoints, or a Hugging Face model. No JAX is imported."""

from typing import Any, NamedTuple

from maxtext.checkpoint import manifest, origin, record
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.checkpoint.record import StartingPoint
from maxtext.configs import huggingface, plugin_keys, pyconfig
from maxtext.configs.files import Setting, Settings
from maxtext.configs.schema import Config
from maxtext.resume.saved_tokenizer import tokenizer_to_save
from maxtext.specs.lora import WITHOUT_ADAPTERS
from maxtext.storage import hub
from maxtext.tools.checkpoint_folders import source_step


class Source(NamedTuple):
    """A model's settings, with what its grown form inherits."""

    name: str
    config: Config
    described: dict[str, Any]  # Its manifest.
    files: origin.Files
    saved: Checkpoint | None = None  # A Hugging Face model has none.


def open_source(name: str, given: Settings) -> Source:
    """Reads the settings of the model at `name`. Those `given` can name its plug-ins."""
    if record.is_hugging_face(name):
        return _hugging_face(hub.absolute(name), given)
    fix = "SOURCE comes first: give a run's folder, RUN/checkpoints/STEP or a Hugging Face model."
    path = source_step(name, "grow", fix)
    saved = manifest.read(path, plugin_keys.load(pyconfig.peek("plugins", given), pyconfig.peek("opt_type", given)))
    saved.check_plugins()
    return Source(str(path), saved.config.updated(WITHOUT_ADAPTERS), manifest.verified(path), saved.origin, saved)


def _hugging_face(name: str, given: Settings) -> Source:
    """Describes the model as a run would that had loaded it and read no text."""
    own = {"model_name": name, "load_parameters_path": name, "dataset_type": "synthetic"}
    settings = {key: Setting(value, "from SOURCE") for key, value in own.items()}
    config, _ = pyconfig.resolve(settings | {key: given[key] for key in given.keys() & {"mtp_num_layers"}})
    huggingface.check_quantization(name)
    tokenizer, files = tokenizer_to_save(config, StartingPoint("load_parameters_path", name))
    return Source(name, config, manifest.describe(config, {}, 1, files) | {"tokenizer": tokenizer}, files)
