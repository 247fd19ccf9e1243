"""Tensor parallelism: each rank of a group has a plain slice of each cut matrix."""
