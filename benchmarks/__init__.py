"""Speed beside the peers and the hardware. Run `python -m benchmarks --help`."""
