"""A GAN that draws digits: two models, and a `Stoke` for each.

stoke-like launch -n 2 --backend fsdp2 examples/gan.py
"""

import argparse

import torch
from digits import load_data
from torch import Tensor, nn
from torch.nn import functional as F

from stoke_like import Stoke, StokeOptimizer, seed_everything

NOISE = 16
SHADES = " .:*#"
ADAM = StokeOptimizer(
    optimizer=torch.optim.Adam, optimizer_kwargs={"lr": 2e-3, "betas": (0.5, 0.999)}
)


def verdict_loss(logits: Tensor, *, real: bool) -> Tensor:
    """Low when the discriminator's verdict is `real`."""
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, float(real)))


def draw(generator: Stoke, count: int) -> Tensor:
    """`count` images from each rank."""
    with torch.no_grad():
        images = generator.model(torch.randn(count, NOISE, device=generator.device))
    gathered: Tensor = generator.gather(images)
    return gathered.float().cpu()


def distance(fake: Tensor, real: Tensor) -> float:
    """The mean distance from an image of either set to the nearest one of the other."""
    pairs = torch.cdist(fake, real)
    return (pairs.amin(dim=0).mean() + pairs.amin(dim=1).mean()).item() / 2


def as_text(images: Tensor) -> list[str]:
    levels = ((images.view(-1, 8, 8) + 1) / 2 * (len(SHADES) - 1)).round().long()
    return [
        "  ".join("".join(SHADES[level] for level in row) for row in rows)
        for rows in levels.transpose(0, 1).tolist()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a GAN on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()

    train, test = load_data()
    seed_everything(0)
    artist = nn.Sequential(nn.Linear(NOISE, 128), nn.ReLU(), nn.Linear(128, 64), nn.Tanh())
    critic = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))
    # `seed` gives each rank a stream of its own, so the ranks draw different noise.
    with (
        Stoke(artist, ADAM, verdict_loss, 32, seed=0, verbose=False) as generator,
        Stoke(critic, ADAM, verdict_loss, 32, seed=0, verbose=False) as discriminator,
    ):
        generator.print(f"distance before: {distance(draw(generator, 256), test.tensors[0]):.3f}")
        loader = discriminator.DataLoader(train, shuffle=True)
        for _ in range(args.epochs):
            for real, _label in loader:
                fake = generator.model(torch.randn(len(real), NOISE, device=generator.device))

                on_real = discriminator.loss(discriminator.model(real), real=True)
                on_fake = discriminator.loss(discriminator.model(fake.detach()), real=False)
                discriminator.backward(on_real + on_fake)
                discriminator.step()

                with discriminator.frozen():
                    fooled = generator.loss(discriminator.model(fake), real=True)
                    generator.backward(fooled, weight=len(real))
                generator.step()

        images = draw(generator, 256)
        generator.print(f"distance after: {distance(images, test.tensors[0]):.3f}")
        generator.print(as_text(images[:6]))


if __name__ == "__main__":
    main()
