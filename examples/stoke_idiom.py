"""A program in the idiom of Stoke 0.2.1. Only its import differs from what Stoke would run.

torchrun --standalone --nproc-per-node 2 examples/stoke_idiom.py
"""

import argparse
import os

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DistributedSampler, TensorDataset

from stoke_like import (
    AMPConfig,
    ClipGradNormConfig,
    DDPConfig,
    DeepspeedConfig,
    DistributedOptions,
    ParamNormalize,
    Stoke,
    StokeOptimizer,
)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on digits, in Stoke's idiom.")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--out", help="file for the trained weights")
    args = parser.parse_args()

    pixels, digits = load_digits(return_X_y=True)
    dataset = TensorDataset(
        torch.tensor(pixels[:1536], dtype=torch.float32) / 16, torch.tensor(digits[:1536])
    )
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))

    stoke_obj = Stoke(
        model=model,
        optimizer=StokeOptimizer(
            optimizer=torch.optim.SGD, optimizer_kwargs={"lr": 0.2, "momentum": 0.9}
        ),
        loss=nn.CrossEntropyLoss(),
        batch_size_per_device=16,
        grad_accum_steps=2,
        grad_clip=ClipGradNormConfig(max_norm=0.5, norm_type=2.0),
        gpu=args.gpu,
        fp16=None,
        distributed=DistributedOptions.ddp.value,
        # Configs of features that are off are ignored, so one list serves every set of flags.
        configs=[
            DDPConfig(local_rank=int(os.environ["LOCAL_RANK"])),
            AMPConfig(init_scale=2.0**14),
            DeepspeedConfig(),
        ],
        verbose=False,
    )
    stoke_obj.print_num_model_parameters(normalize=ParamNormalize.THOUSAND)

    sampler: DistributedSampler[int] = DistributedSampler(
        dataset, num_replicas=stoke_obj.world_size, rank=stoke_obj.rank
    )
    loader = stoke_obj.DataLoader(dataset=dataset, sampler=sampler, num_workers=0)
    scheduler = torch.optim.lr_scheduler.StepLR(stoke_obj.optimizer, step_size=1, gamma=0.5)

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for x, y in loader:
            loss = stoke_obj.loss(stoke_obj.model(x), y)
            stoke_obj.backward(loss)
            stoke_obj.step()
        scheduler.step()
        stoke_obj.print(f"Epoch {epoch}")
        stoke_obj.print_ema_loss()
        stoke_obj.print_synced_loss(loss)

    stoke_obj.barrier()
    stoke_obj.print_on_devices(f"Rank {stoke_obj.rank} is done", rank=stoke_obj.rank)
    if args.out and stoke_obj.rank == 0:
        torch.save(stoke_obj.model_access.state_dict(), args.out)


if __name__ == "__main__":
    main()
