"""Tensor and context parallelism: cutting a block's matrices, or its sequence, among ranks."""
