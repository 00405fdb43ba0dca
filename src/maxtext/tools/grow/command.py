"""Checks that a model can grow as asked, and writes the result as a run. All checks come before it imports JAX."""

import shlex
from collections.abc import Sequence

from maxtext.checkpoint import steps
from maxtext.configs import pyconfig
from maxtext.configs.schema import Config
from maxtext.errors import Damaged, InputError, note
from maxtext.specs import counts
from maxtext.specs.model import model_spec
from maxtext.tools.checkpoint_folders import empty_folder, leased
from maxtext.tools.grow import settings
from maxtext.tools.grow.depth import positions_of
from maxtext.tools.grow.recipes import recipes_of
from maxtext.tools.grow.source import open_source

ORDER = "OUT comes after SOURCE"


def grow(name: str, destination: str, words: Sequence[str], keep: Sequence[int] | None) -> None:
    """Writes to `destination` the model at `name`, with the settings `words` and only the layers `keep`, if given."""
    if "=" in destination and destination.partition("=")[0] in Config.model_fields:
        raise InputError(f"{destination} stands where OUT belongs. Write: maxtext grow SOURCE OUT KEY=VALUE ...")
    given, _ = pyconfig.given_by([None, *words])
    source = open_source(name, given)
    out = empty_folder(destination, ORDER)
    config = settings.grown_config(source.config, given, keep)
    old, new = model_spec(source.config), model_spec(config)
    positions = positions_of(old, new, keep or range(len(old.layers)))
    recipes = recipes_of(old, new, positions)
    if new.moe and not old.moe and new.moe.top_k == 1 and new.moe.normalize:
        note(
            "with one expert a token, norm_topk_prob=true makes its weight 1, so only a balancing loss will train "
            "the routers. With norm_topk_prob=false they learn from the text too"
        )

    from maxtext.tools.grow.writing import write_grown  # It imports JAX.

    try:
        with leased(out, ORDER) as lease:
            written = write_grown(lease, source, config, recipes)
    except Damaged as error:  # A checkpoint can be unreadable for another reason than damage, which is then reported.
        raise (steps.unreadable(source.saved.path, str(error)) if source.saved else error) from None

    before, after = counts.parameters(old), counts.parameters(new)
    print(f"Wrote {written}: {after:,} parameters, from the {before:,} of {source.name}.")
    if len(keep or old.layers) < len(old.layers):
        print("It has only some of the source's layers, so it computes another function.")
    if added := [number for number in range(len(new.layers)) if number not in positions]:
        print(f"The new layers are {', '.join(map(str, added))}. They add nothing until they are trained.")
    to_train = [f"load_parameters_path={destination}", *settings.for_training(source.config, config)]
    print(f"To train it, give a new run the source's model and: {shlex.join(to_train)}")
