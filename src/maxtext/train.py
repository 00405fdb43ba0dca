"""`python -m maxtext.train`."""

import sys

from maxtext.command import run
from maxtext.trainers.pre_train.train import main

if __name__ == "__main__":
    run(main, sys.argv)
