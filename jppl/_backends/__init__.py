"""The back ends, which decide how a pass over the logits runs and never what it computes."""
