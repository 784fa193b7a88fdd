"""Runs models over a corpus: windows, batching, compilation and causality checks."""
