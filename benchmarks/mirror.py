"""Compares Mirror Diffusion with an unconstrained model or with the authors' recipe, on the paper's datasets.

python benchmarks/mirror.py [SET...] [--authors]

Distances are Sliced Wasserstein times 100: means of 20 trials of 1,000 samples. The floor is that of true samples.
"""

import argparse
import time
from statistics import mean, stdev

import pandas as pd
import torch
from diffusers import DDPMScheduler
from diffusers.models.embeddings import get_timestep_embedding
from mirror_sets import SETS
from torch import Tensor, nn

from diffusers_provenance import MirrorDiffusionPipeline, train_table_pipeline
from diffusers_provenance.evaluation.distances import compute_sliced_wasserstein
from diffusers_provenance.mirror import Constraint, Cube
from diffusers_provenance.reporting.tables import format_table

TRIAL_COUNT, TRIAL_SIZE, TRAINING_ROW_COUNT = 20, 1000, 200_000


def train_pipeline(points: Tensor, constraint: Constraint) -> MirrorDiffusionPipeline:
    """Train without observed cells, as the paper does."""
    return train_table_pipeline(pd.DataFrame(points.numpy()), constraint, mask_probability=0)


def sample_rows(pipeline: MirrorDiffusionPipeline, count: int) -> Tensor:
    return torch.tensor(pipeline.sample_table(count).to_numpy())


def compute_distances(samples: Tensor, reference: Tensor, size: int = TRIAL_SIZE) -> list[float]:
    generator, pairs = torch.Generator().manual_seed(0), zip(samples.split(size), reference.split(size), strict=True)
    return [100 * compute_sliced_wasserstein(a, b, generator) for a, b in pairs]


def compute_mean_distance(samples: Tensor, reference: Tensor) -> float:
    return mean(compute_distances(samples, reference))


class AuthorsModel(nn.Module):
    """A residual MLP of 3 blocks and width 256, as the paper describes it."""

    def __init__(self, size: int) -> None:
        super().__init__()

        def create_mlp(in_features: int, out_features: int) -> nn.Module:
            return nn.Sequential(nn.Linear(in_features, 256), nn.SiLU(), nn.Linear(256, out_features))

        self.first, self.time, self.last = nn.Linear(size, 256), create_mlp(128, 256), create_mlp(256, size)
        self.blocks = nn.ModuleList(create_mlp(256, 256) for _ in range(3))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        x = self.first(x) + self.time(get_timestep_embedding(t, 128))
        for block in self.blocks:
            x = (x + block(x)) / 2**0.5
        return self.last(x)


def run_authors_recipe(y: Tensor) -> tuple[Tensor, float, float]:
    """Train on the dual points `y`. Return dual samples, and the seconds of training and of sampling."""
    model, scheduler = AuthorsModel(y.shape[1]), DDPMScheduler(variance_type="fixed_large", clip_sample=False)
    optimizer, start_time = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), time.perf_counter()
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.99))
    for _ in range(100_000 if y.shape[1] >= 19 else 50_000):
        batch, t = y[torch.randint(len(y), (512,))], torch.randint(1000, (512,))
        noise = torch.randn_like(batch)
        optimizer.zero_grad()
        (model(scheduler.add_noise(batch, noise, t), t) - noise).square().mean().backward()
        optimizer.step()
        average.update_parameters(model)
    training_seconds, start_time = time.perf_counter() - start_time, time.perf_counter()
    parts = []
    with torch.no_grad():
        for x in torch.randn(TRIAL_COUNT * TRIAL_SIZE, y.shape[1]).split(4096):
            for t in scheduler.timesteps:
                x = scheduler.step(average(x, t[None]), t, x).prev_sample
            parts.append(x)
    return torch.cat(parts), training_seconds, time.perf_counter() - start_time


def measure_set(name: str, against_authors: bool) -> dict[str, str]:
    torch.manual_seed(0)
    constraint, sample_set = SETS[name]
    data, reference, count = (
        sample_set(TRAINING_ROW_COUNT),
        sample_set(TRIAL_COUNT * TRIAL_SIZE),
        TRIAL_COUNT * TRIAL_SIZE,
    )
    floor = compute_mean_distance(sample_set(count), reference)
    start_time = time.perf_counter()
    pipeline = train_pipeline(data, constraint)
    training_seconds, start_time = time.perf_counter() - start_time, time.perf_counter()
    samples = sample_rows(pipeline, count)
    sampling_seconds, mirror_distance = time.perf_counter() - start_time, compute_mean_distance(samples, reference)
    row = {
        "set": name,
        "floor": f"{floor:.2f}",
        "mirror": f"{mirror_distance:.2f}",
        "ratio": f"{mirror_distance / floor:.2f}",
    }
    if against_authors:
        duals, authors_training, authors_sampling = run_authors_recipe(constraint.to_dual(data).float())
        authors_samples = constraint.to_primal(duals)
        differences = [
            a - b
            for a, b in zip(
                compute_distances(samples, reference), compute_distances(authors_samples, reference), strict=True
            )
        ]
        # A trial of 1,000 is mostly sampling noise. Pooling, against ten times as many true samples, shows the bias.
        pooled_reference = sample_set(10 * count)
        pooled = [
            mean(compute_distances(x.repeat(10, 1), pooled_reference, count))
            for x in (sample_set(count), samples, authors_samples)
        ]
        return row | {
            "authors": f"{compute_mean_distance(authors_samples, reference):.2f}",
            "difference": f"{mean(differences):+.2f} +- {stdev(differences) / TRIAL_COUNT**0.5:.2f}",
            "pooled floor, mirror, authors": "{:.2f}, {:.2f}, {:.2f}".format(*pooled),
            "training, s": f"{training_seconds:.0f} against {authors_training:.0f}",
            "sampling, s": f"{sampling_seconds:.1f} against {authors_sampling:.0f}",
        }
    pipeline.set_progress_bar_config(disable=True)
    violation_count = sum(
        int((~constraint.contains(pipeline(batch_size=5000, num_inference_steps=2, output_type="pt").samples)).sum())
        for _ in range(200)
    )
    if name == "simplex-3a":
        points = reference[:TRIAL_SIZE]
        exact = torch.distributions.Dirichlet(torch.tensor([2.0, 4, 8])).log_prob(
            torch.cat([points, 1 - points.sum(1, True)], 1)
        )
        bound = pipeline.log_likelihood(points)
        print(
            f"Dirichlet(2, 4, 8): bound {bound.mean():.3f}, true {exact.mean():.3f}, "
            f"gap {(exact - bound).mean():.3f} +- {(exact - bound).std() / TRIAL_SIZE**0.5:.3f}, "
            f"correlation {torch.corrcoef(torch.stack([exact, bound]))[0, 1]:.3f}"
        )
    # The same model on the points themselves, sampled without a mirror map.
    generated = sample_rows(train_pipeline(data, Cube(None, None)), count)
    violation_rate = (~constraint.contains(generated)).float().mean()
    return row | {
        "outside, of a million": str(violation_count),
        "plain": f"{compute_mean_distance(generated, reference):.2f}",
        "plain outside": f"{violation_rate:.1%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"default: all of {', '.join(SETS)}")
    parser.add_argument("--authors", action="store_true", help="takes minutes for each set")
    arguments = parser.parse_args()
    rows = []
    for name in arguments.sets or SETS:
        rows.append(measure_set(name, arguments.authors))
        print(", ".join(f"{column}: {value}" for column, value in rows[-1].items()))
    print(format_table(list(rows[0]), [list(row.values()) for row in rows]))


if __name__ == "__main__":
    main()
