"""`kind = "text"`: a prompt through a T5 or UMT5 encoder, cleaned and padded as Wan does it."""

from __future__ import annotations

import html
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal

import numpy as np

from latentstore.encoders.base import as_stored
from latentstore.encoders.checkpoints import TEXT, Checkpoint, locate
from latentstore.encoders.runtime import Model, load_pretrained, quiet, shared_model, unloadable
from latentstore.encoders.settings import TextSettings
from latentstore.errors import ModelError
from latentstore.format.dtypes import numpy_dtype

_CLASSES = {"t5": "T5EncoderModel", "umt5": "UMT5EncoderModel"}


def clean_prompt(prompt: str) -> str:
    """Mojibake mended, HTML entities resolved twice, whitespace collapsed."""
    import ftfy

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())


class T5Encoder:
    takes: Literal["text"] = "text"

    def __init__(self, settings: TextSettings, device: str = "auto") -> None:
        self.settings, self.device = settings, device

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        checkpoint = locate(self.settings, TEXT)
        if not checkpoint.config:
            raise ModelError(
                f"model {checkpoint.name!r} has no config or tokenizer that transformers can read. Wan's original "
                f"{TEXT.original} has key names of its own; the same encoder is in Wan's Diffusers repositories, "
                "so set model = 'Wan-AI/Wan2.1-T2V-1.3B-Diffusers' or a copy of it"
            )
        if (found := checkpoint.config.get("model_type")) not in _CLASSES:
            raise ModelError(
                f"model {checkpoint.name!r} is of type {found!r}; kind = 'text' takes T5 and UMT5, and a subclass of "
                "latentstore.encoders.TextEncoder can take any other"
            )
        return checkpoint

    def provenance(self) -> dict[str, Any]:
        settings = {"max_tokens": self.settings.max_tokens}
        return {
            "kind": "text",
            "model": self._checkpoint.identity(),
            "settings": settings,
            "dtype": self.settings.dtype,
        }

    def estimate_bytes(self, num_frames: int, fps: Fraction, size: tuple[int, int]) -> int:
        """The most that one prompt takes; its padding is not stored."""
        width = self._checkpoint.config.get("d_model", 512)
        return self.settings.max_tokens * width * numpy_dtype(self.settings.dtype).itemsize

    def encode(self, prompt: str) -> tuple[np.ndarray, int]:
        """`[max_tokens, D]` and the number of tokens, end token included; a cut prompt keeps its end token."""
        model = self._model()
        import torch

        text = clean_prompt(prompt)
        with model.call("lower the stream's max_tokens, or use another --device") as (module, tokenizer):
            *words, end = tokenizer.encode(text).ids
            ids = torch.tensor([[*words[: self.settings.max_tokens - 1], end]], device=model.device)
            # Masked padding changes no other row, and would be most of the work.
            states = module(input_ids=ids, return_dict=True).last_hidden_state[0].cpu().numpy()
        padded = np.pad(states, ((0, self.settings.max_tokens - len(states)), (0, 0)))
        return as_stored(padded, self.settings.dtype), len(states)

    def load(self) -> None:
        self._model()

    def _model(self) -> Model:
        return shared_model(self._checkpoint.identity()["weights"], self._checkpoint.name, self.device, self._load)

    def _load(self, device: str) -> tuple[Any, Any]:
        checkpoint = self._checkpoint
        tokenizer, class_name = self._load_tokenizer(), _CLASSES[checkpoint.config["model_type"]]
        module = load_pretrained(
            "transformers", class_name, checkpoint.name, checkpoint.download().parent, ("encoder.",)
        )
        if tokenizer.encode("").ids != [module.config.eos_token_id]:
            raise unloadable(checkpoint.name, "its tokenizer does not end a prompt with the model's end token")
        return module.to(device), tokenizer

    def _load_tokenizer(self) -> Any:
        path = self._checkpoint.repository.fetch(str(self._checkpoint.tokenizer))
        if path.suffix == ".json":
            # transformers would rebuild the rules its own way, and tokens must depend on the digested file alone.
            from tokenizers import Tokenizer

            tokenizer = Tokenizer.from_file(str(path))
        else:
            with quiet("transformers"):
                from transformers import T5Tokenizer

                tokenizer = T5Tokenizer.from_pretrained(str(path.parent), local_files_only=True).backend_tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
