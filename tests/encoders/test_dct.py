import itertools

import av
import numpy as np
from scipy.fft import dctn

from tests.encoders.driving import noise, vae


def test_latents_are_scaled_cosine_coefficients():
    frames = noise(5, 8, 8)
    latent = vae("dct").encode_window(frames)[1, :, 0, 0]
    by_time_row_column_colour = dctn(frames[1:] / 127.5 - 1, norm="ortho") / np.sqrt(4 * 8 * 8 * 3)
    expected = {0: (2, (0, 0, 0, 0)), 2: (16, (0, 0, 0, 2)), 8: (64, (0, 1, 2, 0)), 13: (64, (1, 1, 0, 0))}
    for channel, (gain, index) in expected.items():
        np.testing.assert_allclose(latent[channel], gain * by_time_row_column_colour[index], atol=1e-4)


def test_decoding_inverts_what_was_kept():
    encoder = vae("dct")
    smooth = encoder.decode(encoder.encode_window(noise(9) // 2 + 64))
    assert (smooth.shape, smooth.dtype) == ((9, 16, 24, 3), np.uint8)
    assert np.abs(encoder.decode(encoder.encode_window(smooth)).astype(int) - smooth).max() <= 1


def test_a_hidden_block_is_mid_grey():
    keep = np.ones((16, 24), np.uint8)
    keep[8:, :8] = 0
    plain, masked = (vae("dct").encode_window(noise(5), mask) for mask in (None, keep))
    plain[:, :, 1, 0] = 0
    np.testing.assert_array_equal(masked, plain)


def test_real_footage_is_near_unit_scale_and_recognisable(media):
    with av.open(media / "grid_bbaf2n.mpg") as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in itertools.islice(file.decode(video=0), 9)])
    encoder = vae("dct", dtype="bfloat16")
    latents = encoder.encode_window(frames)
    assert latents.dtype.name == "bfloat16"
    assert 0.3 < latents.astype(np.float32).std() < 2
    assert 10 * np.log10(255**2 / np.mean((encoder.decode(latents) - frames.astype(float)) ** 2)) > 28


def test_provenance_says_that_it_is_not_a_vae():
    provenance = vae("dct").provenance()
    assert "not a VAE" in provenance["note"]
    assert provenance["settings"]["memory_frames"] == 0
