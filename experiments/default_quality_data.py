"""The data sets of `default_quality` that are generated rather than read."""

import re
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor

SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def create_squares(count: int, side: int = 32) -> Tensor:
    """White images, each with one black square of 3 to 7 pixels a side."""
    rng = np.random.default_rng(0)
    images = torch.ones(count, 1, side, side)
    for image in images:
        size = rng.integers(3, 8)
        row, column = rng.integers(0, side - size, 2)
        image[:, row : row + size, column : column + size] = 0
    return images


def create_spots(count: int, side: int = 32) -> Tensor:
    """Black images, each with one Gaussian spot whose standard deviation is 1 to 2 pixels."""
    row, column, width = torch.rand(3, count, 1, 1, 1, generator=torch.Generator().manual_seed(0))
    grid = torch.arange(side) - 3
    squared_distances = (grid[:, None] - (side - 7) * row) ** 2 + (grid - (side - 7) * column) ** 2
    return (-squared_distances / (2 * (1 + width) ** 2)).exp()


def create_numeric_table(row_count: int) -> Tensor:
    """Ten dependent columns: three clusters under a random linear map, with two columns made skewed."""
    generator = torch.Generator().manual_seed(0)
    centers, mixing = 2 * torch.randn(3, 4, generator=generator), torch.randn(4, 10, generator=generator)
    factors = centers[torch.arange(row_count) % 3] + torch.randn(row_count, 4, generator=generator)
    table = factors @ mixing + 0.5 * torch.randn(row_count, 10, generator=generator)
    table[:, :2] = (table[:, :2] / (2 * table[:, :2].std(0))).exp()
    return table


def embed_sentences(count: int) -> Tensor:
    """Unit-length MiniLM embeddings [count, 384] of sentences from the Python language reference."""
    from transformers import AutoModel, AutoTokenizer

    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][^.*=+>]{40,250}\.(?= )", text)))
    sentences = np.random.default_rng(0).choice(sentences, count, replace=False).tolist()
    tokenizer, model = (loader.from_pretrained(SENTENCE_MODEL) for loader in (AutoTokenizer, AutoModel))
    sums = []
    for start in range(0, count, 32):
        batch = tokenizer(sentences[start : start + 32], padding=True, return_tensors="pt")
        with torch.no_grad():
            sums.append((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(sums))
