from functools import partial

import pytest

torch = pytest.importorskip("torch")

from panoweave.generative.device import limit_torch_threads
from panoweave.generative.flows import anagram, blur_images, create_windowed_flow, guided, hybrid
from panoweave.generative.sampling import noised, sample
from panoweave.generative.training import FlowTrainingBatch, train_flow_model
from panoweave.generative.unet import UNet
from panoweave.runtime.executor import start_executor


def make_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_gaussian_flow(mean, std=0.0):
    """Return the exact flow to images with independent Gaussian pixels of the given `mean` and `std`."""

    def compute_velocity(noisy, time):
        denoised = mean + time * std**2 / ((time * std) ** 2 + (1 - time) ** 2) * (noisy - time * mean)
        return (denoised - noisy) / (1 - time)

    return compute_velocity


@pytest.mark.parametrize("stochasticity", [0.0, 0.3])
def test_multi_step_sampling_matches_target_distribution(stochasticity):
    samples = sample(make_gaussian_flow(2.0, 0.5), make_noise(1, 1, 100, 100, seed=1), 100, renewal=stochasticity)
    assert samples.mean() == pytest.approx(2.0, abs=0.03)
    assert samples.std() == pytest.approx(0.5, rel=0.1)


def test_single_step_sampling_returns_mean():
    assert torch.allclose(sample(make_gaussian_flow(2.0, 0.5), make_noise(1, 1, 8, 8), 1), torch.tensor(2.0))


def test_later_start_time_reduces_deviation_from_input():
    image, generator = make_noise(1, 1, 50, 50, seed=1), torch.Generator().manual_seed(2)
    variations = (
        sample(make_gaussian_flow(0.0, 1.0), noised(image, t, generator), 20, start=t) for t in (0.1, 0.5, 0.9)
    )
    early_deviation, mid_deviation, late_deviation = (float((variation - image).std()) for variation in variations)
    assert early_deviation > mid_deviation > late_deviation and late_deviation < 0.15


def test_inpainting_preserves_valid_pixels():
    image, valid_mask = make_noise(1, 3, 8, 8, seed=1), make_noise(1, 1, 8, 8, seed=2) > 0
    samples = sample(make_gaussian_flow(5.0), make_noise(1, 3, 8, 8), 7, known=(image, valid_mask), limit=4.0)
    assert torch.equal(samples, torch.where(valid_mask, image, 4.0))


def test_guided_anagram_and_hybrid_flows_combine_targets():
    a, b, initial_noise = (make_noise(1, 1, 12, 12, seed=seed) for seed in range(3))
    for flow, expected in [
        (guided(make_gaussian_flow(a), make_gaussian_flow(b), 3.0), b + 3 * (a - b)),
        (anagram(make_gaussian_flow(a), make_gaussian_flow(b)), (a + b.rot90(2, (2, 3))) / 2),
        (hybrid(make_gaussian_flow(a), make_gaussian_flow(b), 1.0), blur_images(a, 1.0) + b - blur_images(b, 1.0)),
    ]:
        assert torch.allclose(sample(flow, initial_noise, 5), expected, atol=1e-4)


def test_windowed_flow_reaches_target_only_in_masked_windows(executor):
    target, target_mask = make_noise(1, 1, 21, 50, seed=1), torch.zeros(1, 1, 21, 50, dtype=torch.bool)
    target_mask[..., :20] = True
    initial_noise = make_noise(1, 1, 21, 50)
    flow = create_windowed_flow(lambda window: make_gaussian_flow(target[window]), 8, target_mask, executor)
    samples = sample(flow, initial_noise, 3)
    assert torch.allclose(samples[target_mask], target[target_mask], atol=1e-4)
    assert torch.allclose(samples[..., 30:], initial_noise[..., 30:], atol=1e-4)


STRIPES = torch.stack([(torch.arange(8.0) // 2 % 2 * 2 - 1).expand(8, 8)] * 2)[:, None]
STRIPES[1] = STRIPES[1].mT.clone()


def train_stripe_model(step_count, worker_count):
    def sample_batch(generator):
        classes = torch.randint(2, (8,), generator=generator)
        return FlowTrainingBatch(STRIPES[classes], condition=torch.eye(2)[classes])

    build_model = partial(UNet, 1, conditions=2, widths=(8, 16))
    with start_executor(worker_count) as executor:
        return train_flow_model(build_model, sample_batch, step_count, executor, learning_rate=1e-2).cpu()


def test_guided_sampling_generates_requested_class():
    model, classes = train_stripe_model(120, 1), torch.arange(20) % 2
    flow = guided(partial(model, condition=torch.eye(2)[classes]), model, 2.0)
    with limit_torch_threads():
        samples = sample(flow, make_noise(20, 1, 8, 8), 10)
    assert (samples.sign() == STRIPES[classes]).float().mean() > 0.97


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA reductions are nondeterministic")
def test_trained_weights_are_independent_of_thread_count():
    serial_model, parallel_model = train_stripe_model(4, 1), train_stripe_model(4, 3)
    assert all(map(torch.equal, serial_model.parameters(), parallel_model.parameters()))
