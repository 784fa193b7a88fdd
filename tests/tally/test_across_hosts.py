"""`sum_across_hosts` in two real processes on loopback. Each runs this file as a script."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from jax import NamedSharding, P
from jax.sharding import AxisType, Mesh

import jppl


def test_the_total_mixes_with_a_mesh_of_any_device_order():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def run(process):
        env = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(__file__).parents[2])}
        command = [sys.executable, __file__, address, str(process)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    # The hosts' own tallies come to 4 tokens and 7 nats, and the mesh's to 8 tokens and 24 nats.
    expected = {
        "added": [12, 31],
        "added, then a step": [20, 55],
        "added under the mesh": [12, 31],
        "read under the mesh": [4, 7],
        "summed under the mesh, then a step": [12, 31],
        "two totals, summed again": [8, 14],
        "under a local mesh": [8, 14],
    }
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, range(2))) == [[expected] * 2] * 2


def totals(kind):
    mesh = Mesh(np.array(jax.devices())[[3, 0, 1, 2]], ("data",), axis_types=(kind,))
    local = Mesh(np.array(jax.local_devices()[::-1]), ("data",), axis_types=(kind,))
    nll = np.full(8, 3, np.float32)
    nll = jax.make_array_from_callback((8,), NamedSharding(mesh, P("data")), nll.__getitem__)
    own = jppl.Tally.from_token_nll([[1.0], [2.0] * 3][jax.process_index()])
    total, of_mesh = own.sum_across_hosts(), jppl.Tally.from_token_nll(nll)
    step = jax.jit(lambda tally, nll: tally + jppl.Tally.from_token_nll(nll))

    def read(tally):
        return [tally.tokens, float(tally.total_nll + 0)]

    actual = {
        "added": read(of_mesh + total),
        "added, then a step": read(step(total + of_mesh, nll)),
        "two totals, summed again": read((total + total).sum_across_hosts()),
    }
    with jax.set_mesh(mesh):
        actual["added under the mesh"] = read(total + of_mesh)
        actual["read under the mesh"] = read(total.sum())
        actual["summed under the mesh, then a step"] = read(step(own.sum_across_hosts(), nll))
    with jax.set_mesh(local):
        actual["under a local mesh"] = read((own.sum_across_hosts() + total).sum_across_hosts())
    return actual


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        coordinator_address=sys.argv[1],
        num_processes=2,
        process_id=int(sys.argv[2]),
        local_device_ids=[0, 1],
        cluster_detection_method="deactivate",
        coordinator_bind_address=sys.argv[1],
    )
    print(json.dumps([totals(kind) for kind in (AxisType.Auto, AxisType.Explicit)]))
