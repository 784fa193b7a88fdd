"""The `jppl` program. Requires the `hf` extra."""

import importlib.util
import os
import sys


def run_program() -> None:
    """The entry point, which may change the state of the whole process."""
    if not all(map(importlib.util.find_spec, ("typer", "transformers", "jinja2"))):
        sys.exit('jppl: the command needs the `hf` extra. In a clone, run: pip install ".[hf]"')
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # transformers imports PyTorch wherever it is installed, which takes seconds and is not needed.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    from jppl._cli.commands import main

    main()
