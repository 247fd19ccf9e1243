"""One training loop for every PyTorch backend: change the flag, not the result."""

__version__ = "0.1.0"
