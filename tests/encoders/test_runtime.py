import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from latentstore.encoders.registry import make_encoder
from latentstore.encoders.runtime import models_seconds, resolve_device
from latentstore.errors import ModelError, UsageError
from tests.encoders.driving import noise, vae
from tests.support.models import save_umt5, save_vae


def test_streams_and_threads_share_one_copy_of_a_model(tmp_path, monkeypatch):
    folder, loads, load = save_vae(tmp_path, "kl", seed=41), [], diffusers.AutoencoderKL.from_pretrained
    monkeypatch.setattr(diffusers.AutoencoderKL, "from_pretrained", lambda *a, **k: loads.append(a) or load(*a, **k))
    encoders = [vae(folder), vae(folder, mask="masks"), vae(folder / "vae", dtype="float16")]
    before = models_seconds()
    assert all(encoder.provenance() for encoder in encoders)
    assert (loads, models_seconds()) == ([], before)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda encoder: encoder.encode_window(noise(1)), encoders))
    assert len(loads) == 1
    assert models_seconds() > before


@pytest.mark.parametrize("kind", ["vae", "wav2vec", "text"])
@pytest.mark.parametrize("fault", ["missing", "wrong shape", "unused", "cut short"])
def test_weights_are_never_made_up(kind, fault, vae_folder, wav2vec_folder, tmp_path, capfd):
    if kind == "text":
        save_umt5(tmp_path)
    else:
        shutil.copytree(vae_folder("kl") if kind == "vae" else wav2vec_folder, tmp_path, dirs_exist_ok=True)
    (path,) = tmp_path.rglob("*.safetensors")
    state = {key: value.clone() for key, value in load_file(path).items()}
    key = max(key for key in state if key.startswith("encoder."))
    tensor = state.pop(key)
    changes = {"wrong shape": {key: torch.zeros(3)}, "unused": {key: tensor, "encoder.extra": tensor.clone()}}
    save_file(state | changes.get(fault, {}), path, {"format": "pt"})
    if fault == "cut short":
        path.write_bytes(path.read_bytes()[:-100])
    encoder = make_encoder(kind, {"model": str(tmp_path)}, "cpu")
    with pytest.raises(ModelError, match="cannot be loaded" if fault == "cut short" else f"weights are .*{fault}"):
        encoder.load()
    assert capfd.readouterr() == ("", "")


def test_code_that_a_model_folder_names_is_not_run(tmp_path):
    folder = save_umt5(tmp_path, seed=42) / "text_encoder"
    config = json.loads((folder / "config.json").read_text())
    names = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": names}))
    (folder / "own.py").write_text("raise SystemExit('imported')")
    assert make_encoder("text", {"model": str(tmp_path)}, "cpu").encode("")[1] == 1


def test_bad_devices_are_named(vae_folder):
    with pytest.raises(UsageError, match=r"'gpu' is unknown.*cuda:N"):
        make_encoder("vae", {"model": "dct"}, "gpu")
    with pytest.raises(ModelError, match=r"'cuda:99' is not available.*--device cpu"):
        make_encoder("vae", {"model": str(vae_folder("kl"))}, "cuda:99").encode_window(noise(1))


@pytest.mark.parametrize(("present", "device"), [(True, "cuda:0"), (False, "cpu")])
def test_auto_prefers_cuda(present, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: present)
    assert resolve_device("auto") == device


def test_running_out_of_memory_gives_a_remedy_and_leaves_the_model_usable(vae_folder, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    encoder = vae(vae_folder("kl"))
    with monkeypatch.context() as patch:
        patch.setattr(diffusers.AutoencoderKL, "encode", exhausted)
        with pytest.raises(ModelError, match=r"out of memory on cpu.*batch = 1"):
            encoder.encode_window(noise(1))
    assert encoder.encode_window(noise(1)).shape == (1, 4, 2, 3)
