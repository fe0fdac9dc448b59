import functools

import pytest

from tests.support.models import save_umt5, save_vae, save_wav2vec


@pytest.fixture(scope="session")
def vae_folder(tmp_path_factory):
    """From a family's name to a folder with its small VAE. Tests that change files copy them first."""
    return functools.cache(lambda family: save_vae(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def umt5_folder(tmp_path_factory):
    return save_umt5(tmp_path_factory.mktemp("umt5"), max_shard_size="40KB")


@pytest.fixture(scope="session")
def wav2vec_folder(tmp_path_factory):
    return save_wav2vec(tmp_path_factory.mktemp("wav2vec"))
