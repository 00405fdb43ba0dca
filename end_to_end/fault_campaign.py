"""Breaks a two-host run again and again, and checks that it ends as the uninterrupted run does.

    python -m end_to_end.fault_campaign [--store disk|gs|s3] [--faults 50] [--seed 0]

Each attempt of the job ends by a signal, a full disk, or a persistent bucket fault. Between attempts the newest
checkpoint may be damaged. A bucket also has transient faults, which the job must survive. Expected: "identical".

An attempt takes 15 to 40 seconds on two cores. It needs Linux, where it runs with no network but loopback, and mounts
a small disk that only its own processes see.
"""

import argparse
import contextlib
import itertools
import json
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.utils import emulators, offline
from tests.utils.bucket_requests import RUNNING, STARTING
from tests.utils.damage import DAMAGES, Folder, committed_steps, damage, stored_arrays
from tests.utils.hosts import Hosts
from tests.utils.proxy import KINDS, Fault
from tests.utils.test_helpers import column, records, run_arguments, text_settings, wherever

PHASES = ("steps", "a save", "start-up")
TIMEOUT = 240  # Seconds in which every host must have ended by itself, or got on.
KEPT, PERIOD = 3, 5
TRANSIENT_FAULTS = 3  # In each attempt, while it trains. One more comes while it resumes.
# A request that is carried out, and only loses its answer, does not keep a run from going on.
PERSISTENT = [kind for kind in KINDS if kind not in ("lost", "cut")]


class Campaign:
    def __init__(self, folder, options):
        self.folder, self.random, self.seen = folder, random.Random(f"{options.store} {options.seed}"), Counter()
        self.in_bucket, self.wanted = options.store != "disk", options.faults
        self.store = emulators.start(options.store) if self.in_bucket else small_disk(folder / "disk")
        self.settings = text_settings(folder, 300) | {"num_epoch": 9999, "base_num_decoder_layers": 1}
        self.settings |= {"steps": 10**5, "learning_rate_schedule_steps": 2000, "checkpoint_period": PERIOD}
        self.settings |= {"eval_interval": 11, "eval_steps": 2, "grain_eval_files": self.settings["grain_train_files"]}
        self.settings |= {"train_on_eval_files": True, "eval_global_batch_size": 4}
        self.settings |= {"jax_distributed_heartbeat_timeout": options.peer_seconds, "storage_retry_seconds": 15}
        self.settings |= {"jax_distributed_initialization_timeout": 2 * options.peer_seconds}
        self.settings |= {"document_streams": 2, "enable_tensorboard": True, "max_num_checkpoints_to_keep": KEPT}
        self.places = {"base_output_directory": self.store.url}
        if self.in_bucket:
            self.store.put("data/text.jsonl", self.settings["grain_train_files"].read_bytes())
            self.places["grain_train_files"] = f"{self.store.url}/data/*.jsonl"
        self.suspect = None  # The step that has been damaged since a job last resumed.
        self.damaged = set()

    def run(self):
        signals = itertools.cycle((signal.SIGTERM, signal.SIGKILL))
        for attempt, phase in enumerate(itertools.cycle(PHASES), start=1):
            if self.seen.total() >= self.wanted:
                break
            if attempt % 2 == 0:
                self.damage_the_newest_checkpoint()
            if self.in_bucket and phase == "start-up" and attempt > 3 and self.random.random() < 0.7:
                self.fail_at_the_start()
            elif self.in_bucket and phase != "start-up" and self.random.random() < 0.4:
                self.fail_on_the_way()
            elif not self.in_bucket and attempt % 10 == 4:
                self.fill_the_disk()
            else:
                self.kill(phase, self.random.randrange(2), next(signals))

    def count(self, kind, details):
        self.seen[kind] += 1
        print(f"{time.strftime('%X')} {self.seen.total()}: {kind}: {details}", flush=True)

    @contextlib.contextmanager
    def attempt(self, **settings):
        """Starts the job, and checks afterwards that it began from the right step and lost none."""
        if self.in_bucket and (held := self.store.get("run/.lease")):  # As if its 40 seconds had gone by.
            self.store.put("run/.lease", json.dumps(json.loads(held) | {"time": 0}).encode())
        before = committed_steps(self.store)
        with Hosts(
            2, run_arguments(self.folder, **self.settings | self.places | settings), self.folder / "logs"
        ) as job:
            yield job
        after, good = committed_steps(self.store), [step for step in before if step != self.suspect]
        assert "Traceback" not in job.output(0) + job.output(1), job.outputs()
        assert all(step in after or sum(later > step for later in after) >= KEPT for step in good), (before, after)
        aside = {int(re.match(r"run/damaged/(\d+)", name)[1]) for name in self.store.names("run/damaged/")}
        assert aside <= self.damaged, (aside, self.damaged)
        if first := re.search(r"completed step: (\d+)", job.output()):
            assert int(first[1]) - 1 in (max(good, default=-1), self.suspect), (before, job.outputs())
            if self.suspect is not None:
                print(f"    step {self.suspect} was {'used' if int(first[1]) > self.suspect else 'moved aside'}")
            self.suspect = None

    @contextlib.contextmanager
    def training(self):
        """Yields a running job that has saved a checkpoint and, in a bucket, survived some transient faults."""
        resumes = self.in_bucket and committed_steps(self.store)
        with contextlib.ExitStack() as stack:
            with self.transient_fault(STARTING) if resumes else contextlib.nullcontext():
                job = stack.enter_context(self.attempt())
                job.wait_for("completed step")
            self.wait_for_a_save(job)
            for _ in range(TRANSIENT_FAULTS if self.in_bucket else 0):
                with self.transient_fault(RUNNING) as fault:
                    wait_until(lambda fault=fault: fault.struck, job)
                    self.wait_for_a_save(job)
            yield job

    @contextlib.contextmanager
    def transient_fault(self, requests):
        request, kind = self.random.choice(list(requests)), self.random.choice(KINDS)
        times = 1 if kind == "stall" else self.random.randint(1, 3)
        with self.store.proxy.failing(Fault(kind, requests[request], times=times)) as fault:
            yield fault
        if fault.struck:
            self.count("a transient bucket fault", f"{len(fault.struck)} x {kind} in {request}")

    def wait_for_a_save(self, job):
        reached = int(re.findall(r"completed step: (\d+),", job.output())[-1])
        if self.in_bucket:
            wait_until(lambda: max(committed_steps(self.store), default=-1) >= reached, job)
        else:  # Its files come and go while they are listed.
            step = self.store.root / "run/checkpoints"
            wait_until(lambda: any(x.name.isdecimal() and int(x.name) >= reached for x in step.glob("*")), job)

    def kill(self, phase, victim, number):
        with self.attempt() if phase == "start-up" else self.training() as job:
            if phase == "a save":
                wait_until(self.saving(), job, pause=0.002)
            time.sleep(self.random.random() * (7 if phase == "start-up" else 0.15))
            assert job.running(), job.outputs()
            job.processes[victim].send_signal(number)
            codes = job.codes(TIMEOUT)
            if number == signal.SIGTERM and phase != "start-up":
                assert codes == [143, 143], job.outputs()
                assert committed_steps(self.store)[-1] == records(self.folder)[-1]["step"], job.outputs()
            assert codes[victim] in (-number, 128 + number) and codes[1 - victim] in (42, 143), (codes, job.outputs())
        self.count(number.name, f"to host {victim} during {phase}, and the other exits {codes[1 - victim]}")

    def saving(self):
        """Returns a function that says whether a save has begun since this call."""
        if not self.in_bucket:
            return lambda: any(self.store.root.glob("run/checkpoints/*tmp*"))
        requests, since = self.store.proxy.seen, len(self.store.proxy.seen)
        return lambda: any(request.startswith("write run/checkpoints") for request in requests[since:])

    def fail_at_the_start(self):
        request, kind = self.random.choice(list(STARTING)), self.random.choice(PERSISTENT)
        before = self.store.contents("run/checkpoints/")
        with self.store.proxy.failing(Fault(kind, STARTING[request])), self.attempt(storage_retry_seconds=2) as job:
            assert job.codes(TIMEOUT) == [42, 42], job.outputs()
        assert self.store.contents("run/checkpoints/") == before
        self.count("a persistent bucket fault", f"{kind} in {request}")

    def fail_on_the_way(self):
        request, kind = self.random.choice(list(RUNNING)), self.random.choice(PERSISTENT)
        with self.training() as job, self.store.proxy.failing(Fault(kind, RUNNING[request])):
            assert job.codes(TIMEOUT) == [42, 42], job.outputs()
        self.count("a persistent bucket fault", f"{kind} in {request}")

    def fill_the_disk(self):
        ballast = self.store.root / "ballast"
        with self.training() as job:
            with contextlib.suppress(OSError), ballast.open("wb", buffering=0) as file:
                while job.running():
                    with contextlib.suppress(OSError):
                        file.write(bytes(2**22))
                    time.sleep(0.001)
            codes = job.codes(TIMEOUT)
            assert 1 in codes and set(codes) <= {1, 42} and "space" in job.outputs(), (codes, job.outputs())
        ballast.unlink()
        self.count("a full disk", f"the hosts exit {codes}")

    def damage_the_newest_checkpoint(self):
        if self.suspect is None and len(steps := committed_steps(self.store)) > 1:
            change, self.suspect = self.random.choice(DAMAGES), steps[-1]
            self.damaged.add(self.suspect)
            name = damage(self.store, f"run/checkpoints/{steps[-1]}/", change, self.random, self.random.random() < 0.6)
            self.count(change.__name__.replace("_", " "), name)

    def compare(self):
        """Lets the run finish, and runs it again in one piece on a disk. Returns the number of steps."""
        steps, uninterrupted = committed_steps(self.store)[-1] + 2 * PERIOD, self.folder / "uninterrupted"
        with self.attempt(steps=steps) as job:
            assert job.codes(TIMEOUT) == [0, 0], job.outputs()
        words = run_arguments(uninterrupted, **self.settings | {"steps": steps, "checkpoint_period": steps})
        with Hosts(2, words, self.folder / "logs") as job:
            assert job.codes(3600) == [0, 0], job.outputs()
        assert column(records(self.folder), "step") == list(range(steps))
        assert wherever(records(self.folder)) == wherever(records(uninterrupted))
        assert stored_arrays(self.store.url, steps - 1) == stored_arrays(uninterrupted, steps - 1)
        return steps


def small_disk(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder], check=True)
    return Folder(folder)


def wait_until(condition, job, pause=0.1):
    end = time.monotonic() + TIMEOUT
    while not condition():
        assert job.running() and time.monotonic() < end, job.outputs()
        time.sleep(pause)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", choices=("disk", "gs", "s3"), default="disk")
    parser.add_argument("--faults", "--kills", type=int, default=50, help="at least so many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peer-seconds", type=int, default=4, help="a host's wait for a silent one; more if busy")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside is None or not offline.inside():
        with tempfile.TemporaryDirectory() as folder:
            code = offline.run(__spec__.name, *sys.argv[1:], "--inside", folder)
        sys.exit(f"error: {offline.NO_NAMESPACES}." if code is None else code)

    campaign = Campaign(options.inside, options)
    campaign.run()
    steps = campaign.compare()
    print(*(f"{times} x {what}" for what, times in sorted(campaign.seen.items())), sep="\n")
    print(f"{campaign.seen.total()} faults in {steps} steps: identical")


if __name__ == "__main__":
    main()
