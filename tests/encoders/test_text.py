import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, T5EncoderModel, UMT5EncoderModel

from latentstore.encoders.registry import make_encoder
from latentstore.errors import ModelError

T5 = "google-t5/t5-small"


def text(model, **settings):
    return make_encoder("text", {"model": str(model), "dtype": "float32", **settings}, "cpu")


@torch.no_grad()
def check_against_padded_forward(encoder, tokenizer, model, prompt):
    limit = encoder.settings.max_tokens
    batch = tokenizer([prompt], padding="max_length", max_length=limit, truncation=True, return_tensors="pt")
    expected = model.eval()(batch.input_ids, batch.attention_mask).last_hidden_state[0].numpy()
    values, tokens = encoder.encode(prompt)
    assert (values.shape, tokens) == (expected.shape, batch.attention_mask.sum())
    np.testing.assert_allclose(values[:tokens], expected[:tokens], atol=1e-4)
    assert not values[tokens:].view(np.uint8).any()
    assert values.nbytes == encoder.estimate_bytes(1, 25, (0, 0))


def test_real_t5_matches_a_padded_and_masked_forward_pass():
    tokenizer, model = AutoTokenizer.from_pretrained(T5), T5EncoderModel.from_pretrained(T5)
    for prompt in ("A woman talks to the camera, café 你好.", "", "far too long " * 40):
        check_against_padded_forward(text(T5, max_tokens=48), tokenizer, model, prompt)


@pytest.mark.parametrize("named", [".", "text_encoder"])
def test_sharded_umt5_in_a_diffusers_repository_matches_too(named, umt5_folder):
    assert len(list(umt5_folder.glob("text_encoder/*.safetensors"))) > 1
    tokenizer = AutoTokenizer.from_pretrained(umt5_folder / "tokenizer")
    model = UMT5EncoderModel.from_pretrained(umt5_folder / "text_encoder")
    check_against_padded_forward(text(umt5_folder / named), tokenizer, model, "A man speaks.")


def test_a_config_that_unties_the_embeddings_still_uses_the_shared_ones(umt5_folder, tmp_path):
    config = shutil.copytree(umt5_folder, tmp_path / "copy") / "text_encoder/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": False}))
    np.testing.assert_equal(text(tmp_path / "copy").encode("abc"), text(umt5_folder).encode("abc"))


def test_a_sentencepiece_model_serves_as_the_tokenizer(tmp_path):
    for name in ("config.json", "model.safetensors", "spiece.model"):
        (tmp_path / name).symlink_to(hf_hub_download(T5, name))
    np.testing.assert_equal(text(tmp_path).encode("Two dogs, running."), text(T5).encode("Two dogs, running."))


def test_prompts_are_cleaned_and_cast_once(umt5_folder):
    exact, tokens = text(umt5_folder).encode("<b> café & tea")
    values, same = text(umt5_folder, dtype="bfloat16").encode("  <b>\n\tcafÃ© &amp;amp;  tea ")
    assert (values.dtype.name, same) == ("bfloat16", tokens)
    np.testing.assert_array_equal(values.astype(np.float32), torch.tensor(exact).bfloat16().float().numpy())


def test_wans_original_encoder_gets_the_repository_to_use(tmp_path):
    (path := tmp_path / "models_t5_umt5-xxl-enc-bf16.pth").write_bytes(b"")
    for model in (path, tmp_path):
        with pytest.raises(ModelError, match=r"Wan-AI/Wan2\.1-T2V-1\.3B-Diffusers"):
            text(model).provenance()


def test_a_missing_tokenizer_is_named(umt5_folder, tmp_path):
    shutil.copytree(umt5_folder / "text_encoder", tmp_path / "copy")
    with pytest.raises(ModelError, match=r"no tokenizer\.json"):
        text(tmp_path / "copy").provenance()
