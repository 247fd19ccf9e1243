# ZeRO stage 3 with the parameters and the optimizer's state in host memory.
backend: deepspeed-zero3
precision: bf16
gpu: auto
DeepspeedConfig:
  zero_optimization:
    offload_optimizer:
      device: cpu
    offload_param:
      device: cpu
