# FSDP2 with the parameters, gradients and optimizer state in host memory.
backend: fsdp2
precision: bf16
gpu: auto
FSDP2Config:
  cpu_offload: true
