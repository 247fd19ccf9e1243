"""The parts of `Stoke`."""
