"""What is done to the module itself, the same under every backend."""
