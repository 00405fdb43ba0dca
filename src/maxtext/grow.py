"""The arguments of `maxtext grow`."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import Parser
from maxtext.command import run
from maxtext.errors import brief
from maxtext.tools.grow.command import grow


def main(argv: Sequence[Any]) -> None:
    """Writes a larger model that computes the same function, as a run for eval, export and load_parameters_path.

    num_experts and num_experts_per_tok turn a dense model into a mixture of experts, or multiply the experts of a
    routed one. base_num_decoder_layers adds layers. --keep-layers takes only some layers, to start a smaller student.
    Memory holds one block of one array at a time, however large the model.

    Example:
      python -m maxtext.grow maxtext_output/first maxtext_output/grown num_experts=8 num_experts_per_tok=2 \\
        base_num_decoder_layers=4
    """
    parser = Parser("grow", main, takes_config=False)
    parser.add_argument(
        "source", metavar="SOURCE", help="a run's folder, RUN/checkpoints/STEP, a Hugging Face folder or hf://org/name"
    )
    parser.add_argument("out", metavar="OUT", help="a new or empty folder, on a disk or in a bucket")
    parser.add_argument("settings", metavar="KEY=VALUE", nargs="*", default=[], help="the model's keys that change")
    parser.add_key(
        "keep_layers", metavar="LIST", type=_layer_numbers, help="keep only these layers, counted from 0, as in 0-3,8"
    )
    options = parser.parse(argv)
    grow(options.source, options.out, options.settings, options.keep_layers)


def _layer_numbers(text: str) -> list[int]:
    numbers: list[int] = []
    for item in text.strip("[]").split(","):
        found = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", item.strip())
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span or (numbers and span[0] <= numbers[-1]):
            raise argparse.ArgumentTypeError(f"{brief(text)} must be layers' numbers in rising order, as in 0-3,8")
        numbers += span
    return numbers


if __name__ == "__main__":
    run(main, sys.argv, takes_config=False)
