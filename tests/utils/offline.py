"""Runs a module where loopback is the only network, so that a bucket's client can reach nothing else."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

NO_NAMESPACES = "this machine does not allow `unshare --net`, and a bucket's client runs only inside it"
SET_FLAGS, UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP of netdevice(7).


def inside():
    """The variable names the namespace, so it cannot be set by mistake."""
    return sys.platform == "linux" and os.environ.get("OFFLINE_NAMESPACE") == os.readlink("/proc/self/ns/net")


def run(module, *words):
    """Gives the exit code, or None if there are no namespaces. The module's mounts are its own too."""
    unshare = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        return None
    outside = os.readlink("/proc/self/ns/net")
    return subprocess.run([*unshare, sys.executable, "-m", __spec__.name, outside, module, *map(str, words)]).returncode


if __name__ == "__main__":
    _, outside, *command = sys.argv
    os.environ["OFFLINE_NAMESPACE"] = os.readlink("/proc/self/ns/net")
    assert outside.startswith("net:") and outside != os.environ["OFFLINE_NAMESPACE"], "Call run()."
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    os.execv(sys.executable, [sys.executable, "-m", *command])
