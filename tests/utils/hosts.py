"""Starts real trainer processes that find each other on loopback."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path


class Hosts:
    def __init__(self, count, words, logs, devices=1, prefix=(), program=("-m", "maxtext.train"), **options):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        Path(logs).mkdir(parents=True, exist_ok=True)
        self.logs, self.processes = [Path(logs, f"host{rank}.log") for rank in range(count)], []
        shared = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "JAX_COORDINATOR_ADDRESS": address}
        for rank, log in enumerate(self.logs):
            variables = os.environ | shared | {"JAX_NUM_PROCESSES": str(count), "JAX_PROCESS_ID": str(rank)}
            with log.open("w") as file:
                command = [*prefix, sys.executable, *program, *map(str, words)]
                self.processes.append(subprocess.Popen(command, env=variables, stdout=file, stderr=file, **options))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes:
            process.kill()
            process.wait()

    def output(self, rank=0):
        return self.logs[rank].read_text(errors="replace")

    def running(self):
        return all(process.poll() is None for process in self.processes)

    def wait_for(self, text, seconds=200):
        end = time.monotonic() + seconds
        while text not in self.output():
            assert (self.running() and time.monotonic() < end) or text in self.output(), self.outputs()
            time.sleep(0.005)

    def codes(self, seconds=200):
        try:
            return [process.wait(seconds) for process in self.processes]
        except subprocess.TimeoutExpired:
            raise AssertionError(f"A host is still running.\n{self.outputs()}") from None

    def outputs(self):
        return "\n".join(f"--- host {rank}\n{self.output(rank)[-2500:]}" for rank in range(len(self.logs)))
