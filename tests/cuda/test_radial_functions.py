"""The radial functions of MMD and the energy distance, whose offset is 0, against float64."""

import pytest
import torch

from ..accuracy import TWO_SAMPLE_LOSSES, compute_reference
from ..samples import SAMPLES
from .assertions import assert_accurate, assert_within_tolerance, create_reduction
from .backends import DIMS, DIRECT_PATHS, TENSOR_CORE_PATHS

STATISTICS = list(TWO_SAMPLE_LOSSES)
every_path = pytest.mark.parametrize("path", DIMS)


@every_path
@pytest.mark.parametrize("kind", SAMPLES)
def test_hard_data_in_two_inputs(cuda_backend, path, kind):
    """The emulator runs each statistic on each kind of data on a tensor-core path."""
    x, y = SAMPLES[kind](40, DIMS[path]).float().split([25, 15])
    for statistic in cuda_backend.select_cases(STATISTICS, list(SAMPLES).index(kind), list(DIMS).index(path)):
        assert_accurate(cuda_backend, path, statistic, x, y)


@pytest.mark.parametrize("path", DIRECT_PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_duplicates_on_the_direct_paths(cuda_backend, path, dtype):
    x, y = SAMPLES["duplicates"](40, DIMS[path]).to(dtype).split([25, 15])
    for statistic in STATISTICS:
        assert_accurate(cuda_backend, path, statistic, x, y)


@pytest.mark.parametrize("path", ["simt_tiled", "fused"])
def test_bandwidths_with_and_without_squarings(cuda_backend, path):
    x, y = torch.randn(25, DIMS[path]), torch.randn(15, DIMS[path]) + 0.3
    bandwidth = [1.0, 2.0, 3.0, 4.0, 8.0, 16.0, 32.0, 1000.0]
    for statistic in "mmd_gaussian", "mmd_laplacian", "mmd_imq":
        assert_accurate(cuda_backend, path, statistic, x, y, bandwidth=bandwidth, unbiased=True)


@pytest.mark.parametrize("path", TENSOR_CORE_PATHS)
@pytest.mark.parametrize(("statistic", "std"), [("mmd_imq", 0), ("mmd_imq", 0.01), ("mmd_laplacian", 0.42)])
def test_clusters_that_only_just_pass_the_cancellation_check(cuda_backend, path, statistic, std):
    """Two rows at the origin keep the center there. With std = 0, t is rounding error of either sign."""
    direction = torch.randn(DIMS[path]).sign()
    x, y = (sign * direction + std * torch.randn(62, DIMS[path]) for sign in (1, -1))
    x[-1] = y[0] = 0
    assert_accurate(cuda_backend, path, statistic, x, y, bandwidth=[(DIMS[path] / 1.5) ** 0.5])


@pytest.mark.parametrize("path", ["simt_small_dim", "fused"])
def test_decaying_functions_ignore_distances_that_overflow(cuda_backend, path):
    x, y = torch.randn(25, DIMS[path]), torch.randn(15, DIMS[path])
    x[:2], y[3] = 1e30, -1e18
    for statistic in "mmd_gaussian", "mmd_laplacian", "mmd_imq":
        assert_accurate(cuda_backend, path, statistic, x, y, bandwidth=[3.0])


@every_path
def test_energy_distance_is_accurate_or_nan_near_overflow(cuda_backend, path):
    """Python rejects data on this scale, so the coefficients are those of the data without the outlier."""
    x, y = torch.randn(25, DIMS[path]), torch.randn(15, DIMS[path])
    reduction = create_reduction("energy", x, y)
    x, y = x.repeat(3, 1, 1), y.repeat(3, 1, 1)
    x[:, 7, 0] = torch.tensor([1e17, 1e19, 1e25])
    outputs = cuda_backend.run_reduction(path, reduction, x, y)
    assert outputs[0].isnan().tolist() == [False, True, True]
    assert_within_tolerance(compute_reference("energy", x[0], y[0]), outputs, 0, 25, x.dtype)
