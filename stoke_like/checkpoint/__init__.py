"""Whole state out of shards, and back."""
