"""`python -m maxtext.train`."""

import signal
import sys

if __name__ == "__main__":  # As `run` does, but before the imports, during which SIGUSR1 would kill the job.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)

from maxtext.command import run
from maxtext.trainers.pre_train.train import main

if __name__ == "__main__":
    run(main, sys.argv)
