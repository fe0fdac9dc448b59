"""Lip sync on Wan 2.1, as OmniAvatar and LipForcing keep it: a folder of tensor files for each sample."""
