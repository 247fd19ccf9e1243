# ZeRO stage 2 with the optimizer's state in host memory: less GPU memory, slower updates.
backend: deepspeed-zero2
precision: bf16
gpu: auto
DeepspeedConfig:
  zero_optimization:
    offload_optimizer:
      device: cpu
