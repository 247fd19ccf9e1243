"""The arithmetic of an update, written once for all backends."""
