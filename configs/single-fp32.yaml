# One process.
backend: single
precision: fp32
gpu: auto
