# DDP with Apex level O2: a float16 model over fp32 master weights, with a dynamic loss scale.
backend: ddp
precision: apex_O2
gpu: auto
