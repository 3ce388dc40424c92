"""Train the noise estimation network from scratch, and write its weights into the package."""

import functools
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np

from denoise.noise.estimation import network
from experiments.fit import training_images
from experiments.fit.examples import ExampleGenerator, write_examples
from experiments.fit.hard_examples import HardExampleGenerator

# Parts have 5,000 examples each. The refinement mixes the hard parts with some ordinary ones.
PART_COUNT, HARD_PART_COUNT, REPEATED_PART_COUNT = 95, 5, 10
# Keeping only this much of the refinement's change retains more of what the first stage learnt.
REFINEMENT_FRACTION = 0.75


@click.command()
@click.option("--directory", type=Path, default="results/fit", help="Cache of images and examples.")
@click.option("--data", "data_directory", type=Path, default="data", help="From `make data`.")
@click.option("--output", "output_path", type=Path, default=network.WEIGHTS_PATH)
def main(directory: Path, data_directory: Path, output_path: Path) -> None:
    """Fit the noise network on ordinary examples, then refine it with the hard ones."""
    training_images.collect_images(directory, data_directory)
    with ProcessPoolExecutor() as executor:
        write_part = functools.partial(write_examples, directory, ExampleGenerator)
        validation_path, *paths = executor.map(write_part, range(PART_COUNT + 1))
        write_part = functools.partial(write_examples, directory, HardExampleGenerator)
        hard_paths = list(executor.map(write_part, range(1, HARD_PART_COUNT + 1)))
    import torch

    from experiments.fit import training

    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_float32_matmul_precision("high")
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    datasets = training.load_datasets(paths)
    weights = training.initialize_weights(datasets[0][0].shape[2])
    training.train_network(
        weights, datasets, step_count=18_000, blocks_per_step=1 << 15, learning_rate=2e-3
    )
    first_weights = {name: tensor.detach().clone() for name, tensor in weights.items()}
    torch.manual_seed(0)
    datasets = training.load_datasets(paths[:REPEATED_PART_COUNT] + hard_paths)
    training.train_network(
        weights, datasets, step_count=1000, blocks_per_step=1 << 13, learning_rate=3e-4
    )
    weights = {
        name: torch.lerp(first_weights[name], tensor.detach(), REFINEMENT_FRACTION)
        for name, tensor in weights.items()
    }
    arrays = {name: tensor.half().cpu().numpy() for name, tensor in weights.items()}
    np.savez(output_path, **arrays)
    losses = training.compute_mean_losses(weights, training.load_datasets([validation_path]))
    terms = ", ".join(f"{name} {loss:.3f}" for name, loss in losses.items())
    print(f"Validation loss {sum(losses.values()):.3f}: {terms}")


if __name__ == "__main__":
    main()
