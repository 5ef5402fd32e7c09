"""One contract for every protection, then the Gaussian's accounting."""

import math

import pytest
import torch
from scipy import stats
from support import setting_for

from fedpac import InputError
from fedpac.protections import accounting
from fedpac.protections.gaussian import Gaussian, multiplier_for
from fedpac.protections.spec import PROTECTIONS, parse_protection
from fedpac.randomness import TrialStreams
from fedpac.seeds import Seed
from fedpac.training.federation import gather

EXAMPLES = ["none", "gaussian:clip=0.5,multiplier=2.5", "gaussian:clip=1e-06,multiplier=0.30000000000000004"]


def streams(trials=1):
    return TrialStreams(Seed(0), range(trials), torch.device("cpu"))


def test_every_protection_is_under_the_contract():
    assert {parse_protection(spec).name for spec in EXAMPLES} == set(PROTECTIONS)


@pytest.mark.parametrize("spec", EXAMPLES)
def test_a_spec_comes_back_exactly(spec):
    assert parse_protection(spec).spec == spec


@pytest.mark.parametrize("spec", EXAMPLES)
def test_the_likelihood_describes_the_real_distortion_even_of_a_zero_update(spec):
    protection = parse_protection(spec)
    [noise] = protection.distort((torch.zeros(1, 1, 400, 500),), 10, streams())
    deviation = protection.likelihood(10).deviation
    assert float(noise.double().std()) == pytest.approx(deviation, rel=0.01)
    assert abs(float(noise.mean())) <= 0.01 * deviation
    if deviation:
        assert abs(stats.kurtosis(noise.flatten().double().numpy())) < 0.05


@pytest.mark.parametrize("spec", EXAMPLES)
def test_an_epsilon_comes_only_with_a_clip_that_bounds_every_record(digits, spec):
    client = setting_for(digits, 50, spec).client
    features, labels = gather(digits.data.pool, torch.arange(50)[None, None])
    shares = client.update(client.network.initial(streams()), features, labels).shares
    clip = client.protection.record_clip
    assert (client.protection.epsilon(30, 1e-5) is None) == (clip is None)
    if clip:
        assert float(shares.squared_norms.sqrt().max()) * 50 == pytest.approx(clip, rel=1e-5)


def test_the_deviation_is_clip_times_multiplier_over_the_planned_count():
    assert Gaussian(2, 3).likelihood(12).deviation == 0.5


def test_noise_is_independent_across_trials_rounds_clients_and_layers_of_one_shape():
    source, zeros = streams(2), (torch.zeros(2, 2, 100, 100),) * 2
    draws = torch.stack([torch.stack(Gaussian(1, 1).distort(zeros, 1, source)) for _ in range(2)])
    correlations = torch.corrcoef(draws.reshape(16, -1)) - torch.eye(16)
    assert correlations.abs().max() < 0.05


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("gaussian:clip=inf,multiplier=1", "clip.*inf"),
        ("gaussian:clip=1,multiplier=nan", "multiplier.*nan"),
        ("gaussian:clip=-1,multiplier=1", "clip.*-1"),
        ("gaussian:clip=0,multiplier=1", "clip"),
        ("gaussian:clip=1e-30,multiplier=1", "clip"),
        ("gaussian:clip=1,multiplier=-2", "multiplier.*-2"),
        ("gaussian:clip=1", "lacks multiplier"),
        ("gaussian:clip=1,clip=2,multiplier=1", "twice"),
        ("gaussian:clip=one,multiplier=1", "'one'"),
        ("gaussian:clip=1,sigma=1", "sigma"),
        ("gausian", "Did you mean 'gaussian'"),
        ("none:clip=1", "clip"),
        ("", "Unknown protection"),
        (3, "text"),
    ],
)
def test_a_bad_spec_is_refused_by_name_and_value(spec, cause):
    with pytest.raises(InputError, match=cause):
        parse_protection(spec)


@pytest.mark.parametrize(("mu", "epsilon", "delta"), [(1, 1, 0.12693673750664394), (40, 1000, 2.5362965149565507e-07)])
def test_gdp_agrees_with_high_precision_values_both_ways(mu, epsilon, delta):
    assert accounting.gdp_delta(mu, epsilon) == pytest.approx(delta, rel=1e-9)
    assert accounting.gdp_epsilon(mu, delta) == pytest.approx(epsilon, rel=1e-9)
    assert accounting.gdp_mu(epsilon, delta) == pytest.approx(mu, rel=1e-9)


def test_rounds_compose_by_their_square_root():
    assert Gaussian(7, 4).epsilon(16, 0.12693673750664394) == pytest.approx(1, rel=1e-9)


def test_a_tiny_multiplier_shows_its_huge_epsilon_and_none_shows_no_guarantee():
    assert Gaussian(1, 0.001).epsilon(30, 1e-5) > 30 / 0.001**2 / 2
    assert Gaussian(1, 1e-300).epsilon(30, 1e-5) is None
    assert Gaussian(1, 0).epsilon(30, 1e-5) is None


@pytest.mark.parametrize("cap", [0.01, 1, math.pi, 50, 1e6])
def test_the_multiplier_for_an_epsilon_cap_is_the_least_that_meets_it(cap):
    multiplier = multiplier_for(cap, 30, 1e-5)
    assert (
        Gaussian(1, multiplier * (1 + 1e-9)).epsilon(30, 1e-5)
        <= cap
        < Gaussian(1, multiplier * 0.999).epsilon(30, 1e-5)
    )
