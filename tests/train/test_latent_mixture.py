import torch
from sklearn.mixture import GaussianMixture
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal

from cwkernels.train.latent_mixture import fit_latent_mixture


def test_the_mixture_fits_as_well_as_scikit_learn_and_samples_its_clusters():
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(400, 2, generator=generator) @ torch.tensor([[1, 0.9], [0, 0.3]])
    latents[:100, 0] += 12
    mixture = fit_latent_mixture(latents)
    components = MultivariateNormal(mixture.means, scale_tril=mixture.cholesky_factors)
    log_likelihood = MixtureSameFamily(Categorical(mixture.weights), components).log_prob(latents).mean()
    reference = GaussianMixture(len(mixture.weights), reg_covar=0.015, random_state=0).fit(latents)
    assert abs(log_likelihood - reference.score(latents)) < 0.1

    samples = mixture.sample(20_000, generator)
    assert abs((samples[:, 0] > 6).float().mean() - 0.25) < 0.02
    torch.testing.assert_close(samples[samples[:, 0] < 6].T.cov(), latents[100:].T.cov(), atol=0.06, rtol=0)


def test_identical_latents_give_a_point_mass():
    samples = fit_latent_mixture(torch.ones(100, 3)).sample(10, torch.Generator())
    torch.testing.assert_close(samples, torch.ones(10, 3), atol=1e-4, rtol=0)
