"""What works on this machine: `survey` looks, and `trials` with `rank` prove it."""
