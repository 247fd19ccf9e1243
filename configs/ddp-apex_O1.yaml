# DDP with Apex level O1: casts operation by operation, with a dynamic loss scale.
backend: ddp
precision: apex_O1
gpu: auto
