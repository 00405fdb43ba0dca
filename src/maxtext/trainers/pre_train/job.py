"""Until handoff."""

from maxtext.trainers.pre_train.run_setup import RunSetup as Job
from maxtext.trainers.pre_train.run_setup import set_up_run as open_job
from maxtext.trainers.pre_train.run_setup import start_devices as devices_here

__all__ = ["Job", "devices_here", "open_job"]
