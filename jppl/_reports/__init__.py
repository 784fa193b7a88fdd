"""Results of corpus evaluation: metrics, intervals, comparison and storage. It runs no model."""
