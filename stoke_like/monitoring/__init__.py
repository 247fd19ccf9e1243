"""Watching a run: the progress bar, and the log with its sinks."""
