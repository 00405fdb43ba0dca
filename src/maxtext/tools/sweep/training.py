"""Trains a sweep's runs here, one after another."""

from collections.abc import Sequence

from maxtext import registry
from maxtext.configs.budget import sized
from maxtext.errors import Diverged, RunError, StopRequested, Unavailable, note, warn
from maxtext.tools.sweep.grid import Point
from maxtext.trainers.pre_train import loop
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.run_setup import start_devices
from maxtext.trainers.pre_train.sharing import SharedSteps
from maxtext.trainers.pre_train.train import announce, check_installed


def train_all(points: Sequence[Point]) -> dict[str, str]:
    """Trains each run, and returns the messages of those that failed, by run_name.

    A failure does not stop the others.
    """
    with registry.plugin_errors():
        devices, offered = start_devices(points[0].config)
        for point in points:  # What the devices cannot run shows before any run trains.
            Program(sized(point.config, len(devices)), devices, offered=offered)
    shared, failures = SharedSteps(), {}
    for number, point in enumerate(points, 1):
        note(f"run {number} of {len(points)}: {' '.join(f'{key}={text}' for key, text in point.typed.items())}")
        check_installed(point.config)
        announce(point.config)
        try:
            loop.train(point.config, shared)
        except Diverged as error:
            note(f"it diverged: {error.problem}")
        except StopRequested:  # The request was for this run alone.
            note("it was stopped. The same command resumes it")
        except Unavailable:  # The next would fail too, and a restart can cure it.
            raise
        except RunError as error:
            warn(f"it failed: {error}")
            failures[point.config.run_name] = str(error)
    return failures
