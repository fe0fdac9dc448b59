import numpy as np
import pytest

import latentstore as ls
from latentstore.layouts import OmniAvatarDataset


def test_sound_at_another_rate_is_not_served_as_16_khz(tmp_path):
    latents = ls.Stream(np.zeros((21, 2, 4, 4), np.float32), ls.Segments(81, [0], stride=4))
    streams = {
        "latents": latents,
        "masked_latents": latents,
        "audio_emb": np.zeros((81, 3), np.float32),
        "text_emb": ls.Stream(np.ones((2, 3), np.float32), ls.Static()),
        "latent_mask": ls.Stream(np.ones((4, 4), np.uint8), ls.Static()),
        "audio": ls.Stream(np.zeros(81 * 960, np.float32), ls.Rate(24_000)),
    }
    with ls.Writer(tmp_path) as writer:
        writer.add("c", streams, fps=25)
    assert OmniAvatarDataset(tmp_path)[0]["real"].shape == (2, 21, 4, 4)
    with pytest.raises(ls.UsageError, match=r"16000 Hz, but the stream 'audio' is stored as Rate\(24000\)"):
        OmniAvatarDataset(tmp_path, load_audio_waveform=True)
