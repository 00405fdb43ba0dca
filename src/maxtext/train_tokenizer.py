"""The arguments of `maxtext train_tokenizer`."""

import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import settings_of
from maxtext.command import run
from maxtext.tools.train_tokenizer import train_tokenizer


def main(argv: Sequence[Any]) -> None:
    """Trains a byte-level BPE of vocab_size on a config's text, and writes it to the new file tokenizer_path.

    It learns from at most tokenizer_sample_bytes of the weighted mixture, and prints each source's bytes a token.
    The last ids are BOS, EOS, tokenizer_special_tokens and tokenizer_added_tokens. With base_tokenizer_path, it only
    adds the tokens of those two keys to that tokenizer.

    Examples:
      python -m maxtext.train_tokenizer base.yml dataset_type=grain grain_file_type=text grain_train_files=my_files \\
        vocab_size=32000 tokenizer_path=tokenizer.json
      python -m maxtext.train_tokenizer base_tokenizer_path=tokenizer.json tokenizer_path=chat/tokenizer.json \\
        'tokenizer_special_tokens=["<|im_start|>", "<|im_end|>"]'
    """
    train_tokenizer(settings_of("train_tokenizer", main, argv))


if __name__ == "__main__":
    run(main, sys.argv)
