"""One checkpoint format for every backend. docs/checkpoint-format.md describes it."""
