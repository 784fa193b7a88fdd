"""Evaluate over every device of every host. Start the same command on each host.

One host:       python sharded_eval.py FILE ...
A TPU slice:    python sharded_eval.py FILE ... --cluster
CPU processes:  python sharded_eval.py FILE ... --coordinator 127.0.0.1:7777 --processes 2 --id 0
"""

import argparse
import unicodedata
from pathlib import Path

import jax
from jax.sharding import AxisType

import jppl
import jppl.models


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="a UTF-8 text")
    add("--model", default="distilbert/distilgpt2", help="a hub name or a directory")
    add("--cluster", action="store_true", help="let JAX find the other hosts (TPU, Slurm)")
    add("--coordinator", metavar="HOST:PORT", help="or name the address of process 0")
    add("--processes", type=int, default=1, help="how many there are")
    add("--id", type=int, default=0, help="which one this is")
    args = parser.parse_args()

    if args.cluster:
        jax.distributed.initialize()
    elif args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=args.coordinator,
        )
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    model = jppl.models.load(args.model)

    # Each host reads only its own share. The shares need not be equal, and may be empty.
    local_files = args.files[jax.process_index() :: jax.process_count()]
    texts = (unicodedata.normalize("NFC", path.read_text("utf-8-sig")) for path in local_files)
    report = jppl.evaluate(
        model.apply,
        model.params,
        (jppl.Document(model.encode(text), text) for text in texts),
        window=model.window,
        bos_id=model.bos_id,
        batch_size=2 * jax.local_device_count(),
        mesh=mesh,
    )
    if jax.process_index() == 0:  # Every host holds the report of all.
        print(f"{jax.device_count()} device(s) on {jax.process_count()} host(s)\n{report}")


if __name__ == "__main__":
    main()
