"""The arguments of `maxtext check`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import settings_of
from maxtext.command import run
from maxtext.tools.check.start import check


def main(argv: Sequence[Any]) -> None:
    """Tries a job on this machine's own devices, and keeps nothing. Start it as you would train, on every host.

    It compares each kernel that the job uses with a float32 reference, forward and backward, tries the collectives
    and the run's store, and then times some steps from random weights. A failure names the setting that avoids it.

    Example:
      python -m maxtext.check base.yml model_name=qwen3-0.6b max_target_length=2048 per_device_batch_size=1 \\
        report_file=check.json
    """
    check(settings_of("check", main, argv))


if __name__ == "__main__":
    run(main, sys.argv)
