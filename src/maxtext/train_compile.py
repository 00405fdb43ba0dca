"""`python -m maxtext.train_compile`."""

import sys

from maxtext.command import run
from maxtext.trainers.pre_train.train_compile import main

if __name__ == "__main__":
    run(main, sys.argv)
