"""The arguments of `maxtext prepare_data`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import settings_of
from maxtext.command import run
from maxtext.tools.prepare_data import prepare_data


def main(argv: Sequence[Any]) -> None:
    """Tokenizes a config's text on all cores, and prints the settings with which train reads the result.

    It writes Megatron's .bin and .idx files to prepared_data_dir. After an interruption, the same command goes on.

    Example:
      python -m maxtext.prepare_data base.yml dataset_type=grain grain_file_type=jsonl 'grain_train_files=web/*.gz' \\
        tokenizer_type=huggingface tokenizer_path=tokenizer.json vocab_size=128256 prepared_data_dir=tokens
    """
    prepare_data(settings_of("prepare_data", main, argv))


if __name__ == "__main__":
    run(main, sys.argv)
