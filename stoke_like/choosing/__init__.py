"""Choosing the fastest set-up that fits in a rank's memory."""
