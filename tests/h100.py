"""Compiles for an H100 on a machine that has no GPU, and reads the compiled program."""

import functools
import importlib.util
import os
import re
import shutil
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies

from support import skip_or_fail

# The H100 SXM, in the fields of XLA's `GpuDeviceInfoProto`.
_HARDWARE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3_352_320_000_000,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
}


@functools.cache
def get_devices(count):
    """Devices that can be compiled for, and cannot run anything."""
    wheels = importlib.util.find_spec("nvidia")
    for directory in wheels.submodule_search_locations if wheels else ():
        os.environ["PATH"] += f"{os.pathsep}{Path(directory, 'cu13', 'bin')}"
    if not (importlib.util.find_spec("jax_cuda13_plugin") and shutil.which("ptxas")):
        skip_or_fail("Compiling for an H100 needs the `test-cuda` extra.")
    jax.devices()  # This registers the plugin.
    fields = " ".join(f"{name}: {value}" for name, value in _HARDWARE.items())
    target = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {fields} }}"
    )
    topology = f"1x1x{count}"
    return topologies.get_topology_desc("", "cuda", target_config=target, topology=topology).devices


def compile_for_h100(fn, *args):
    """Compile `fn` for `ShapeDtypeStruct` arguments. Those with no sharding go on one GPU."""
    one_gpu = jax.NamedSharding(jax.sharding.Mesh(np.array(get_devices(1)), "gpu"), jax.P())
    args = jax.tree.map(lambda x: x.update(sharding=x.sharding or one_gpu), args)
    options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    return jax.jit(fn).lower(*args).compile(options)


def list_launches(compiled):
    """The HLO line of each fusion, sort, copy and library or kernel call that is launched."""
    launch = re.compile(r" (fusion|custom-call|sort|copy)\(")
    computations = re.split(r"\n(?=\S)", compiled.as_text())
    lines = (x for text in computations if not text.startswith("%fused") for x in text.splitlines())
    return [line.split(", metadata=")[0].strip() for line in lines if launch.search(line)]


def count_kernel_launches(compiled):
    return sum('custom_call_target="mosaic_gpu' in line for line in list_launches(compiled))
