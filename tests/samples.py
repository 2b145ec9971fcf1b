"""Kinds of data on which sums over pairs are known to go wrong. Each maps (n, d) to a float64 sample."""

import torch


def draw_normal(n, d):
    return torch.randn(n, d, dtype=torch.float64)


def draw_clusters(n, d, distance, std=0.1):
    signs = torch.randint(2, (n, 1)) * 2 - 1
    return distance * signs + std * draw_normal(n, d)


def draw_with_outlier(n, d, row=0):
    x = draw_normal(n, d)
    x[row] = 1e6
    return x


def draw_duplicates(n, d):
    return draw_normal((n + 1) // 2, d).repeat(2, 1)[:n]


SAMPLES = {
    "normal": draw_normal,
    "shifted": lambda n, d: draw_normal(n, d) + 1e4,
    "tiny": lambda n, d: draw_normal(n, d) * 1e-3,
    "wide": lambda n, d: draw_normal(n, d) * 100,
    "huge": lambda n, d: draw_normal(n, d) * 1e4,
    "near_clusters": lambda n, d: draw_clusters(n, d, 3),
    "far_clusters": lambda n, d: draw_clusters(n, d, 1e4),
    # Close pairs that only just pass the cancellation check, where a Gram product is least accurate.
    "cancellation_limit": lambda n, d: draw_clusters(n, d, 0.7, 0.01),
    "rank_two": lambda n, d: draw_normal(n, 2) @ draw_normal(2, d),
    "heavy_tails": lambda n, d: draw_normal(n, d) / draw_normal(n, 1),
    "outlier": draw_with_outlier,
    "duplicates": draw_duplicates,
    "wide_duplicates": lambda n, d: draw_duplicates(n, d) * 100,
    "all_equal": lambda n, d: draw_normal(1, d).repeat(n, 1),
}
