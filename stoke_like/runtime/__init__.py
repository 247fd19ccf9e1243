"""Ranks, devices and the messages between them."""
