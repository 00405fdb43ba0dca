"""Gives the settings that GKE's GPU nodes need in a pod's environment, beyond those that XPK sets.

They are the ones that Google's page "Maximize GPU network bandwidth" requires.
"""

from collections.abc import Sequence

from maxtext.errors import LOST_PEER, InputError
from maxtext.tools.launch.machines import Machines

A3_HIGH, A3_MEGA = "h100-80gb-8", "h100-mega-80gb-8"
LIBRARIES = "/usr/local/nvidia/lib64"  # Where a pod has the node's driver and NCCL's network plug-in.
# A node's plug-in comes with a script that has the settings for its version.
SCRIPTS = {A3_MEGA: f"{LIBRARIES}/nccl-env-profile.sh"}
SCRIPTS |= dict.fromkeys(("h200-141gb-8", "b200-8", "gb200-4"), "/usr/local/gib/scripts/set_nccl_env.sh")
TCPX = {  # This plug-in has no script.
    "NCCL_SOCKET_IFNAME": "eth0",
    "NCCL_ALGO": "Ring",
    "NCCL_PROTO": "Simple",
    "NCCL_CROSS_NIC": "0",
    "NCCL_NET_GDR_LEVEL": "PIX",
    "NCCL_P2P_PXN_LEVEL": "0",
    "NCCL_DYNAMIC_CHUNK_SIZE": "524288",
    "NCCL_P2P_NET_CHUNKSIZE": "524288",
    "NCCL_P2P_PCI_CHUNKSIZE": "524288",
    "NCCL_P2P_NVL_CHUNKSIZE": "1048576",
    "NCCL_BUFFSIZE": "4194304",
    "NCCL_NSOCKS_PERTHREAD": "4",
    "NCCL_SOCKET_NTHREADS": "1",
    "NCCL_GPUDIRECTTCPX_CTRL_DEV": "eth0",
    "NCCL_GPUDIRECTTCPX_SOCKET_IFNAME": "eth1,eth2,eth3,eth4",
    "NCCL_GPUDIRECTTCPX_TX_BINDINGS": "eth1:8-21,112-125;eth2:8-21,112-125;eth3:60-73,164-177;eth4:60-73,164-177",
    "NCCL_GPUDIRECTTCPX_RX_BINDINGS": "eth1:22-35,126-139;eth2:22-35,126-139;eth3:74-87,178-191;eth4:74-87,178-191",
    "NCCL_GPUDIRECTTCPX_PROGRAM_FLOW_STEERING_WAIT_MICROS": "500000",
}
VARIABLES = {
    # XPK mounts the host's folder of TCPX sockets over /tmp, and only root may write there.
    A3_HIGH: TCPX | {"TMPDIR": "/var/tmp"},
    A3_MEGA: {"NCCL_LIB_DIR": LIBRARIES},
}
# With its network named, NCCL fails if the plug-in does not load. It would otherwise fall back to plain sockets.
NETWORKS = {A3_HIGH: "GPUDirectTCPX_v7", A3_MEGA: "FasTrak"}


def variables(target: Machines, given: Sequence[str]) -> list[str]:
    """Returns the NAME=VALUE pairs for xpk's --env, in which the `given` ones win."""
    found = dict(VARIABLES.get(target.device_type, {}))
    if target.slices > 1 and target.device_type in NETWORKS:
        found["NCCL_NET"] = NETWORKS[target.device_type]
    found |= dict(pair.split("=", 1) for pair in given)
    return [f"{name}={value}" for name, value in found.items()]


def prelude(target: Machines, given: Sequence[str]) -> str:
    """Returns the shell commands that load the node's NCCL settings, and then the user's own from `given` again."""
    if not (script := SCRIPTS.get(target.device_type)):
        return ""
    # A new node may not have its plug-in yet, so a restart can cure this. One node alone needs none.
    missing = f"else echo error: this node lacks {script} of the NCCL plug-in >&2; exit {LOST_PEER}; "
    own = [pair for pair in given if pair.startswith("NCCL_")]
    if quoted := [pair.partition("=")[0] for pair in own if "'" in pair]:
        raise InputError(f"--env {quoted[0]} cannot have an apostrophe, which XPK would change. Remove it.")
    exports = "".join(f"export '{pair}'; " for pair in own)
    return f"if [ -f {script} ]; then . {script}; {missing if target.slices > 1 else ''}fi; {exports}"
