"""Heads with one hidden layer, against a PyTorch loop. The problem is not convex, so objectives are compared."""

import functools

import numpy as np
import torch
from common import time_call
from torch.nn import functional

import kshot_jax as ks
from jobs.measure import build_prior, choose_variance, measure_job, print_result
from kshot_jax.softmax.retraining.multiset import draw_sets, retrain_heads

BASELINE_SET_COUNT = 16
STEP_COUNTS = (25, 35, 50, 75, 100, 150, 200, 300)


def run(base, new):
    sets = draw_sets(np.random.default_rng(2), np.arange(len(base.class_names)), 100, 5)
    variance = choose_variance(base)
    prior = build_prior(base)
    retrain = functools.partial(retrain_heads, base.x, base.y, sets, [prior, prior], (5,))
    converged = measure_job(retrain)
    tasks = [
        (torch.tensor(data.x), torch.tensor(data.y)) for data in map(base.select_classes, sets[:BASELINE_SET_COUNT])
    ]

    def compute_loss(first, second, x, y):
        hidden = functional.elu(functional.linear(x, first[:, :-1], first[:, -1]))
        logits = functional.linear(hidden, second[:, :-1], second[:, -1])
        penalty = (first.square().sum() + second.square().sum()) / (2 * variance)
        return functional.cross_entropy(logits, y, reduction="sum") + penalty

    def fit_head(x, y, step_count):
        layers = [(0.01 * torch.randn(5, x.shape[1] + 1)).requires_grad_(), torch.eye(5, 6, requires_grad=True)]
        optimizer = torch.optim.LBFGS(layers, max_iter=step_count, history_size=10, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            loss = compute_loss(*layers, x, y)
            loss.backward()
            return loss

        optimizer.step(closure)
        return compute_loss(*layers, x, y).item()

    def fit_with_pytorch(step_count, thread_count):
        torch.manual_seed(0)
        torch.set_num_threads(thread_count)
        return np.mean([fit_head(*task, step_count) for task in tasks])

    def compute_mean_loss(measurement):
        heads = zip(*(map(torch.tensor, rows) for rows in measurement.result.layers), strict=True)
        return np.mean([compute_loss(*head, *task).item() for head, task in zip(heads, tasks, strict=False)])

    target_loss = 1.001 * compute_mean_loss(converged)
    step_count = next((count for count in STEP_COUNTS if fit_with_pytorch(count, 1) <= target_loss), STEP_COUNTS[-1])
    seconds, baseline_loss, thread_count = min(
        (*time_call(functools.partial(fit_with_pytorch, step_count, count)), count) for count in (1, 2)
    )
    attempts = (measure_job(functools.partial(retrain, ks.Map(5e-4, count))) for count in STEP_COUNTS)
    early_stopped = next(attempt for attempt in attempts if compute_mean_loss(attempt) <= target_loss)
    for label, measurement in (("both to 0.1% of the objective", early_stopped), ("ours to convergence", converged)):
        print_result(
            f"100 hidden-layer heads, {label}",
            f"PyTorch L-BFGS, {step_count} steps ({thread_count})",
            seconds * len(sets) / BASELINE_SET_COUNT,
            measurement,
            f"objective {compute_mean_loss(measurement):.1f}; baseline {baseline_loss:.1f}",
        )
