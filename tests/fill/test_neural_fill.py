import json

import numpy as np
import pytest

torch = pytest.importorskip("torch")
diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")

from panoweave.errors import PanoweaveError, UsageError
from panoweave.fill import diffusion_prior, unet_prior
from panoweave.fill.coarse_image import CoarseImage
from panoweave.fill.filling import fill_array
from panoweave.generative.device import limit_torch_threads, select_device
from panoweave.generative.pretrained import Pretrained
from panoweave.generative.sampling import sample
from panoweave.imaging.filters import fill_push_pull
from panoweave.options import Options

IMAGE = np.random.default_rng(0).integers(0, 255, (48, 96, 3), np.uint8)
VALID_MASK = np.tri(48, 96, 60, dtype=bool)
TINY_MODEL_CONFIG = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4, "sample_size": 8}


@pytest.fixture(autouse=True)
def reduced_hyperparameters(monkeypatch):
    for name, value in {
        "TRAINING_STEP_COUNT": 3,
        "TRAINING_PATCH_SIZE": 16,
        "BATCH_SIZE": 6,
        "SAMPLING_STEP_COUNT": 4,
        "LAYER_WIDTHS": (12, 16),
    }.items():
        monkeypatch.setattr(unet_prior, name, value)
    monkeypatch.setattr(diffusion_prior, "SAMPLING_STEP_COUNT", 2)
    monkeypatch.setattr(diffusion_prior, "WINDOW_COUNT", 2)


def test_unet_prior_extrapolates_stripes(monkeypatch, executor):
    monkeypatch.setattr(unet_prior, "TRAINING_STEP_COUNT", 150)
    expected = np.repeat(np.sin(np.arange(40, dtype=np.float32) * 0.8)[:, None, None], 60, 1)
    valid_mask = np.ones((40, 60), bool)
    valid_mask[:, 52:] = False
    coarse_image = CoarseImage(np.dstack([expected] * 3) * valid_mask[..., None], valid_mask.astype(np.float32))
    prior = unet_prior.UNetPrior()(coarse_image, executor)
    assert np.abs(prior - expected).mean() < 0.7 * np.abs(fill_push_pull(expected, valid_mask) - expected).mean()


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA reductions are nondeterministic")
def test_neural_fill_preserves_valid_pixels_and_is_thread_count_independent():
    serial, parallel = (fill_array(IMAGE, VALID_MASK, Options(fill="neural", jobs=jobs)) for jobs in (1, 2))
    assert np.array_equal(serial, parallel) and np.array_equal(serial[VALID_MASK], IMAGE[VALID_MASK])
    assert not np.array_equal(serial, fill_array(IMAGE, VALID_MASK, Options(fill="fast")))


@pytest.mark.parametrize("shape", [(1, 2), (3, 300), (40, 40)])
def test_neural_fill_propagates_single_valid_pixel(shape):
    valid_mask = np.zeros(shape, bool)
    valid_mask[0, 0] = True
    assert (fill_array(np.full(shape, 77, np.uint8), valid_mask, Options(fill="neural")) == 77).all()


def make_unconditional_pipeline(prediction_type="epsilon"):
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2, **TINY_MODEL_CONFIG
    )
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(prediction_type=prediction_type))


def make_text_pipeline(directory, in_channels):
    torch.manual_seed(0)
    tokens = ["<|startoftext|>", "<|endoftext|>", "a</w>", "b</w>"]
    (directory / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (directory / "merges.txt").write_text("#version: 0.2\n")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **TINY_MODEL_CONFIG
        ),
        text_encoder=transformers.CLIPTextModel(
            transformers.CLIPTextConfig(vocab_size=4, bos_token_id=0, eos_token_id=1, **sizes)
        ),
        tokenizer=transformers.CLIPTokenizer.from_pretrained(directory, model_max_length=6),
        unet=diffusers.UNet2DConditionModel(
            in_channels=in_channels,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=8,
            attention_head_dim=2,
            **TINY_MODEL_CONFIG,
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_pretrained_flow_matches_scheduler_prediction(tmp_path, prediction_type):
    pipeline = make_unconditional_pipeline(prediction_type)
    pipeline.save_pretrained(tmp_path)
    noisy, alpha_cumprod = torch.randn(1, 3, 8, 8), float(pipeline.scheduler.alphas_cumprod[300])
    signal_scale, noise_scale = alpha_cumprod**0.5, (1 - alpha_cumprod) ** 0.5
    with limit_torch_threads(), torch.no_grad():
        expected = pipeline.scheduler.step(pipeline.unet(noisy, 300).sample, 300, noisy).pred_original_sample
        flow, initial = Pretrained(str(tmp_path)).flow(), (noisy / (signal_scale + noise_scale)).to(select_device())
        denoised = sample(flow, initial, 1, start=signal_scale / (signal_scale + noise_scale), limit=1.0)
    assert torch.allclose(denoised.cpu(), expected, atol=1e-3)


@pytest.mark.parametrize("in_channels", [4, 9], ids=["text-to-image", "inpainting"])
def test_prompt_changes_text_conditioned_fill(tmp_path, in_channels):
    make_text_pipeline(tmp_path, in_channels).save_pretrained(tmp_path / "model")
    options = Options(fill="neural", fill_model=str(tmp_path / "model"))
    a, b = (fill_array(IMAGE, VALID_MASK, options.replace_values(fill_prompt=prompt)) for prompt in "ab")
    assert np.array_equal(a[VALID_MASK], IMAGE[VALID_MASK]) and not np.array_equal(a, b)


def test_unconditional_model_fills_grayscale_silently_and_rejects_prompt(tmp_path, capfd):
    make_unconditional_pipeline().save_pretrained(tmp_path)
    options, gray = Options(fill="neural", fill_model=str(tmp_path)), IMAGE[..., 0]
    capfd.readouterr()
    result = fill_array(gray, VALID_MASK, options)
    assert np.array_equal(result[VALID_MASK], gray[VALID_MASK]) and result[~VALID_MASK].std() > 20
    assert capfd.readouterr() == ("", "")
    with pytest.raises(UsageError, match="has no text encoder"):
        fill_array(gray, VALID_MASK, options.replace_values(fill_prompt="a"))


def test_pretrained_rejects_empty_directory_and_pickled_weights(tmp_path):
    with pytest.raises(PanoweaveError, match=r"Cannot load .*model_index\.json"):
        Pretrained(str(tmp_path))
    make_unconditional_pipeline().save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(PanoweaveError, match=r"Cannot load .*safetensors"):
        Pretrained(str(tmp_path))
