"""Breaks a two-host run again and again, and checks that it ends as the unbroken run does.

    python -m end_to_end.fault_campaign [--kills 100] [--seed 0]

Besides the kills, the disk fills once and the newest checkpoint is cut short once. Expected: "identical". A kill takes
10 to 20 seconds on two cores. It needs Linux, where it mounts a small disk that only its own processes see.
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from maxtext.checkpoint.arrays import Arrays
from tests.utils.hosts import Hosts
from tests.utils.test_helpers import column, maths, records, run_arguments, saved_steps, text_settings

PHASES = ("steps", "a save", "start-up")
PATIENCE = 90  # Seconds in which every host must have ended by itself.


class Campaign:
    def __init__(self, folder, kills):
        self.folder, self.disk = folder, folder / "disk"
        self.disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", self.disk], check=True)
        self.settings = text_settings(folder, 300) | {"num_epoch": 9999, "base_num_decoder_layers": 1}
        self.settings |= {"steps": 150 + 15 * kills, "checkpoint_period": 7, "max_num_checkpoints_to_keep": 2}
        self.settings |= {"eval_interval": 11, "eval_steps": 2, "grain_eval_files": self.settings["grain_train_files"]}
        self.settings |= {"jax_distributed_heartbeat_timeout": 4, "jax_distributed_initialization_timeout": 8}
        self.settings |= {"document_streams": 2, "enable_tensorboard": True}

    def start(self, place=None):
        return Hosts(2, run_arguments(place or self.disk, **self.settings), self.folder / "logs")

    def finish(self, place=None):
        with self.start(place) as job:
            assert job.codes(3600) == [0, 0], job.outputs()

    def kill(self, phase, victim, number, chance):
        with self.start() as job:
            if phase == "start-up":
                time.sleep(chance * 7)
            else:
                job.wait_for("completed step")
                while phase == "a save" and job.running() and not any(self.disk.glob("run/checkpoints/*tmp*")):
                    time.sleep(0.002)
                time.sleep(chance * 0.15)
            assert job.running(), job.outputs()
            job.processes[victim].send_signal(number)
            codes = job.codes(PATIENCE)
            assert "Traceback" not in job.outputs(), job.outputs()
            if number == signal.SIGTERM and phase != "start-up":
                assert codes == [143, 143], job.outputs()
                assert saved_steps(self.disk)[-1] == records(self.disk)[-1]["step"], job.outputs()
            assert codes[victim] in (-number, 128 + number) and codes[1 - victim] in (42, 143), (codes, job.outputs())
            return codes[1 - victim]

    def fill_the_disk(self):
        with self.start() as job:
            job.wait_for("completed step")
            with contextlib.suppress(OSError), (self.disk / "ballast").open("wb", buffering=0) as file:
                while job.running():
                    with contextlib.suppress(OSError):
                        file.write(bytes(2**22))
                    time.sleep(0.001)
            codes = job.codes(PATIENCE)
            assert 1 in codes and set(codes) <= {1, 42} and "space" in job.outputs(), (codes, job.outputs())
        (self.disk / "ballast").unlink()

    def cut_the_newest_checkpoint(self):
        while len(saved_steps(self.disk)) < 2:
            self.kill("steps", 0, signal.SIGTERM, 0)
        for file in self.disk.glob(f"run/checkpoints/{saved_steps(self.disk)[-1]}/items/ocdbt.process_1/d/*"):
            os.truncate(file, file.stat().st_size // 2)
        self.kill("steps", 1, signal.SIGTERM, 0)
        assert "warning:" in (self.folder / "logs/host0.log").read_text()

    def final_state(self, place):
        arrays = Arrays(place / f"run/checkpoints/{self.settings['steps'] - 1}")
        return {name: arrays.open(name).read().result().tobytes() for name in arrays.names}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        with tempfile.TemporaryDirectory() as folder:
            again = [sys.executable, "-m", "end_to_end.fault_campaign", *sys.argv[1:], "--inside", folder]
            sys.exit(subprocess.run(["unshare", "--mount", *(["-r"] if os.geteuid() else []), *again]).returncode)

    campaign, chance, seen = Campaign(Path(options.inside), options.kills), random.Random(options.seed), Counter()
    for count in range(options.kills):
        phase, number = PHASES[count % 3], (signal.SIGTERM, signal.SIGKILL)[count % 2]
        victim = chance.randrange(2)
        other = campaign.kill(phase, victim, number, chance.random())
        seen[f"{number.name} during {phase}: the other host exits {other}"] += 1
        print(f"{count}: {number.name} to host {victim} during {phase}; saved {saved_steps(campaign.disk)}", flush=True)
        if count == options.kills // 3:
            campaign.fill_the_disk()
        if count == 2 * options.kills // 3:
            campaign.cut_the_newest_checkpoint()
    campaign.finish()
    campaign.finish(unbroken := campaign.folder / "unbroken")
    assert column(records(campaign.disk), "step") == list(range(campaign.settings["steps"]))
    assert maths(records(campaign.disk)) == maths(records(unbroken))
    assert campaign.final_state(campaign.disk) == campaign.final_state(unbroken)
    print(*(f"{times} x {what}" for what, times in sorted(seen.items())), "identical", sep="\n")


if __name__ == "__main__":
    main()
