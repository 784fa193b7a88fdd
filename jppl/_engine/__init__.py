"""What every call does around a pass: validation, masking, sharding, derivatives and `vmap`."""
