"""The softmax and the statistics, as mathematics on one tile. Nothing here loops or shards."""
