"""Context parallelism: each rank of a group runs the blocks on a part of each sequence."""
