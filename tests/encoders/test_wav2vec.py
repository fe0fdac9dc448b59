import math
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from transformers import Wav2Vec2FeatureExtractor, Wav2Vec2Model

from latentstore.encoders.registry import make_encoder
from latentstore.encoders.wav2vec_cnn import features
from latentstore.errors import MediaError, UsageError
from tests.support.models import save_wav2vec

REAL = "facebook/wav2vec2-base-960h"


def sound(samples, seed=0):
    """A rising tone in noise, neither centred nor of unit variance."""
    seconds = np.arange(samples) / 16_000
    tone = np.sin(2 * np.pi * 200 * seconds * (1 + seconds))
    return (0.1 + 0.2 * tone + 0.05 * np.random.default_rng(seed).normal(size=samples)).astype(np.float32)


def normalised(wave, samples):
    values = Wav2Vec2FeatureExtractor()(wave, sampling_rate=16_000).input_values[0]
    return np.pad(values, (0, samples - len(values)))


@torch.no_grad()
def layer_by_layer(model, samples, rows):
    features = model.feature_extractor(torch.tensor(samples)[None])[0].double().numpy()
    steps = features.shape[1]
    stretched = np.stack([np.interp(np.linspace(0, steps - 1, rows), np.arange(steps), row) for row in features], 1)
    state = model.feature_projection(torch.tensor(stretched).float()[None])[0]
    state = state + model.encoder.pos_conv_embed(state)
    norm_last = model.config.do_stable_layer_norm
    states = [state if norm_last else model.encoder.layer_norm(state)]
    for layer in model.encoder.layers:
        output = layer(states[-1])
        states.append(output[0] if isinstance(output, tuple) else output)
    if norm_last:
        states[-1] = model.encoder.layer_norm(states[-1])
    return torch.cat([states[-1], *states], -1)[0].numpy()


def embed(model, wave, num_frames, fps=25, **settings):
    encoder = make_encoder("wav2vec", {"model": str(model), **settings}, "cpu")
    rows = np.concatenate(list(encoder.encode(wave, num_frames, Fraction(fps))))
    assert rows.nbytes == encoder.estimate_bytes(num_frames, fps, (0, 0))
    return rows


@pytest.fixture(scope="module")
def real():
    return Wav2Vec2Model.from_pretrained(REAL).eval()


@pytest.fixture(scope="module")
def small(wav2vec_folder):
    return Wav2Vec2Model.from_pretrained(wav2vec_folder).eval()


def test_real_speech_matches_the_layer_by_layer_reference(real, media):
    resampler = av.AudioResampler("flt", "mono", 16_000)
    with av.open(media / "grid_bbaf2n.mpg") as file:
        wave = np.concatenate([f.to_ndarray()[0] for frame in file.decode(audio=0) for f in resampler.resample(frame)])
    rows = embed(REAL, wave, 81)
    assert (rows.shape, rows.dtype) == ((81, 10752), np.float32)
    np.testing.assert_array_equal(rows[:, :768], rows[:, -768:])
    np.testing.assert_allclose(rows, layer_by_layer(real, normalised(wave, 81 * 640), 81), atol=2e-3, rtol=1e-3)


def test_real_weights_match_the_reference_at_a_fractional_rate(real):
    wave = sound(12_000)
    expected = layer_by_layer(real, normalised(wave, 16_016), 30)
    np.testing.assert_allclose(embed(REAL, wave, 30, "30000/1001"), expected, atol=2e-3, rtol=1e-3)


def test_the_large_models_layout_matches_too(tmp_path):
    folder = save_wav2vec(tmp_path, do_stable_layer_norm=True, feat_extract_norm="layer")
    expected = layer_by_layer(Wav2Vec2Model.from_pretrained(folder).eval(), normalised(sound(6400), 6400), 10)
    np.testing.assert_allclose(embed(folder, sound(6400), 10), expected, atol=1e-4)


@pytest.mark.parametrize("layout", [{}, {"conv_bias": True}, {"feat_extract_norm": "layer"}])
@pytest.mark.parametrize("samples", [400, 32_079, 32_080, 32_400, 100_001])
def test_the_cnn_gives_the_same_in_pieces_as_in_one_pass(tmp_path, layout, samples):
    model = Wav2Vec2Model.from_pretrained(save_wav2vec(tmp_path, **layout)).eval()
    wave = torch.from_numpy(sound(samples) * np.linspace(0, 9, samples, dtype=np.float32))
    with torch.no_grad():
        for norm in model.feature_extractor.conv_layers[0].layer_norm.parameters():
            norm.uniform_(0.5, 2, generator=torch.Generator().manual_seed(0))
        whole, lengths = model.feature_extractor(wave[None]), []
        model.feature_extractor.conv_layers[0].conv.register_forward_pre_hook(lambda _, x: lengths.append(x[0].numel()))
        torch.testing.assert_close(features(model, wave), whole, rtol=0, atol=1e-4 * float(whole.abs().max()))
    assert max(lengths) < 33_000


def test_long_sound_goes_in_spans_normalised_as_a_whole(wav2vec_folder, small):
    wave = sound(70_000) * np.linspace(0, 2, 70_000, dtype=np.float32)
    whole = normalised(wave, 115 * 640)
    rows = embed(wav2vec_folder, wave, 115, span_seconds=2, overlap_seconds=0.4)
    for first, keep_first, keep_stop in [(0, 0, 45), (40, 45, 77), (65, 77, 115)]:
        span = layer_by_layer(small, whole[first * 640 : (first + 50) * 640], 50)
        np.testing.assert_allclose(rows[keep_first:keep_stop], span[keep_first - first : keep_stop - first], atol=1e-4)


def test_rows_stay_in_step_and_reads_stay_short_over_ten_minutes(tmp_path):
    fps, frames, pulses = Fraction(30000, 1001), 18_000, np.arange(100, 18_000, 997)

    class Pulses:
        longest = 0

        def __len__(self):
            return math.floor(frames * 16_000 / fps)

        def __getitem__(self, cut):
            self.longest = max(self.longest, cut.stop - cut.start)
            samples = np.arange(cut.start, cut.stop)
            return (np.isin(samples * 30 // 16_016, pulses) * (samples % 7 - 3)).astype(np.float32)

    wave, folder = Pulses(), save_wav2vec(tmp_path, conv_dim=(4,) * 7)
    projected = embed(folder, wave, frames, fps, span_seconds=20, overlap_seconds=4)[:, 16:32]
    assert wave.longest < len(wave) / 8
    for pulse in pulses:
        change = np.linalg.norm(projected[pulse - 10 : pulse + 11] - projected[pulse - 10], axis=1)
        assert abs(int(change.argmax()) - 10) <= 1


@pytest.mark.parametrize(("samples", "frames", "fps"), [(0, 3, 25), (1, 1, 25), (266, 1, 60), (100, 2, 120)])
def test_very_short_clips_work(samples, frames, fps, wav2vec_folder):
    rows = embed(wav2vec_folder, sound(samples), frames, fps, dtype="bfloat16")
    assert (rows.shape, rows.dtype.name) == ((frames, 64), "bfloat16")
    assert np.isfinite(rows).all()


def test_sound_past_the_clips_end_is_not_heard(wav2vec_folder):
    np.testing.assert_array_equal(embed(wav2vec_folder, sound(9000), 5), embed(wav2vec_folder, sound(9000)[:3200], 5))


def test_bad_input_is_refused(wav2vec_folder):
    with pytest.raises(MediaError, match="not finite"):
        embed(wav2vec_folder, np.array([0, np.nan], np.float32), 1)
    with pytest.raises(MediaError, match="16000 a second"):
        embed(wav2vec_folder, sound(100), 100, fps=16_000)
    with pytest.raises(UsageError, match="more than half"):
        embed(wav2vec_folder, sound(100), 1, span_seconds=5)
