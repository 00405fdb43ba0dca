"""Describes devices that are not here, so that the real compilers can target them. Nothing here uses the network."""

import mmap
import sys
from importlib.util import find_spec
from pathlib import Path

import jax
from jax.experimental import topologies

from maxtext.errors import InputError, brief
from maxtext.runtime.hosts import keep_libtpu_offline
from maxtext.specs.hardware import Topology


def described_devices(topology: Topology, slices: int) -> list[jax.Device]:
    """Returns the devices of some slices or nodes of a topology. They can be compiled for, and cannot run anything."""
    if sys.platform != "linux":
        raise InputError("The TPU and GPU compilers need Linux. Run this command there, or in a Linux container image.")
    if not jax.config.jax_platforms:
        jax.config.update("jax_platforms", "cpu")  # Leaves this machine's own accelerators, if any, to other jobs.
    try:
        return _tpus(topology, slices) if topology.chip.platform == "tpu" else _gpus(topology, slices)
    except jax.errors.JaxRuntimeError as error:
        raise InputError(f"The compiler does not know this compile_topology: {brief(error)}") from error


def _tpus(topology: Topology, slices: int) -> list[jax.Device]:
    if not find_spec("libtpu"):
        raise InputError(f"Compiling for a TPU needs libtpu. Run: pip install 'jax[tpu]=={jax.__version__}'")
    keep_libtpu_offline()
    return topologies.get_topology_desc(
        f"{topology.chip.compiler_name}:{'x'.join(map(str, topology.shape))}",
        platform="tpu",
        chip_config_name=topology.chip.chip_config,
        chips_per_host_bounds=topology.chips_per_host,
        wrap=topology.wrap,
        num_slices=slices,
    ).devices


def _gpus(topology: Topology, nodes: int) -> list[jax.Device]:
    plugins = _cuda_plugins()
    if not plugins:
        raise InputError(
            f"Compiling for a GPU needs the CUDA plugin. Run: pip install 'jax[cuda13]=={jax.__version__}'"
        )
    jax.devices("cpu")  # Registers the plugins.
    description = _gpu_description(plugins[0], topology.chip.compiler_name)
    shape = f"{nodes}x1x{topology.devices}"
    return topologies.get_topology_desc(platform="cuda", target_config=description, topology=shape).devices


def _cuda_plugins() -> list[Path]:
    return [file for folder in sys.path for file in Path(folder).glob("jax_plugins/xla_cuda*/xla_cuda_plugin.so")]


def _gpu_description(plugin: Path, name: str) -> str:
    """Returns XLA's own description of a chip, which its library holds as text."""
    last_line = f'device_description_str: "{name}"'.encode()
    with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library:
        end = library.find(last_line)
        if end < 0:
            raise InputError(f"This CUDA plugin has no description of the {name}. Run: pip install -U 'jax[cuda13]'")
        return library[library.rfind(b"gpu_device_info {", 0, end) : end + len(last_line)].decode()
