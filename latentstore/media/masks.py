"""Which pixels of a mask file are 1. Tools disagree on how to say so; a `Survey` of the file tells them apart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from latentstore.errors import MediaError
from latentstore.media.mask_survey import MANY, NOISE, SQUARE, Layers, Survey, brightest, grey

Values = Sequence[int | str]
Foreground = Literal["auto", "alpha", "brightness"] | Values
Reading = Callable[[Layers], np.ndarray]  # To `[h, w]`, from 0 to 1.

_BLACK, _WHITE = 0, 0xFFFFFF
_VOID = 255  # The palette entry that PASCAL VOC and DAVIS give to pixels of no class.


@dataclass(frozen=True)
class MaskRule:
    """The keys of a recipe's masks `stream`.

    `foreground` names a channel, or lists the ids and `"#rrggbb"` colours that are 1. `background` lists those that
    are 0 instead.
    """

    foreground: Foreground = "auto"
    background: Values | None = None
    stream: str = "masks"


def choose_reading(survey: Survey, rule: MaskRule, name: str, notes: list[str]) -> Reading:
    """Raises `MediaError`, with the keys that would settle it, where a file can be read in more than one way."""
    return _MaskChoice(survey, rule, name, notes).reading()


class _MaskChoice:
    def __init__(self, survey: Survey, rule: MaskRule, name: str, notes: list[str]) -> None:
        self._survey, self._rule, self._name, self._notes = survey, rule, name, notes

    def reading(self) -> Reading:
        survey, rule = self._survey, self._rule
        if rule.background is not None:
            listed = self._listed(rule.background)
            return lambda layers: ~listed(layers) & _opaque(layers)
        if not isinstance(rule.foreground, str):
            listed = self._listed(rule.foreground)
            return lambda layers: listed(layers) & _opaque(layers)
        if rule.foreground == "brightness":
            return self._brightness()
        if rule.foreground == "alpha":
            if not survey.alphas:
                raise MediaError(f'{self._name}: foreground = "alpha", but it has no alpha channel; change that key')
            return self._alpha()
        void = _VOID in survey.palette and 2 < len(survey.palette) <= MANY and survey.palette_shows_ids
        if survey.transparent and not (void and survey.transparent_ids == {0}):
            if survey.black_and_white:
                raise self._ambiguous(
                    "it has transparent, black and white areas", "foreground=alpha", "foreground=brightness"
                )
            return self._alpha()
        if survey.palette_shows_ids:
            return self._palette()
        if survey.palette == {0: _WHITE, 1: _BLACK} and _majority(survey.border_ids) == 0:
            self._note("white is read as 1, though it is entry 0 of its palette and may be the background")
        return self._colours() if survey.coloured else self._greys()

    def _alpha(self) -> Reading:
        levels = sorted(self._survey.alphas)
        # An overlay is half transparent all over its objects.
        full = np.float32(levels[-1] if len(levels) == 2 and levels[0] == 0 else 255)
        return lambda layers: np.ones(layers.colour.shape[:2]) if layers.alpha is None else layers.alpha / full

    def _brightness(self) -> Reading:
        peak = self._survey.peak
        full = np.float32(1 if peak < 2 else 255 if peak < 256 else 65535)
        return lambda layers: grey(layers).astype(np.float32) / full

    def _greys(self) -> Reading:
        survey = self._survey
        levels, peak = sorted(survey.levels), survey.peak
        full = 255 if peak < 256 else 65535
        few = len(levels) <= MANY and all(level % 1 == 0 for level in levels)
        if peak < 2:
            return self._brightness()
        if few and survey.lossless and len(levels) == 2 and levels[0] == 0:
            return lambda layers: grey(layers).astype(np.float32) / np.float32(peak)
        # Compression leaves areas of nearly black and nearly white; lossless files have none of the second kind.
        noisy = survey.lossless is False or any(full - NOISE <= level < full for level in levels)
        middle = [level for level in survey.flat_levels if (NOISE if noisy else 0) < level < full - NOISE]
        if peak > full // 2 and not (few and len(levels) > 2 and middle):
            return self._brightness()
        ids = [int(level) for level in levels if 0 < level < full]
        if few and survey.lossless and peak == full and len(ids) == 1 and ids[0] < 100:
            self._note(
                f'its values are 0, {ids[0]} and {full}, so {ids[0]} is read as 1, and {full}, for "ignore", as 0'
            )
            return lambda layers: grey(layers) == ids[0]
        if not few:
            raise self._ambiguous(
                f"its values reach {peak:g}, so it is neither a 0/1 nor a 0/{full} mask",
                "foreground=brightness",
                "background=[0]",
            )
        shown = ", ".join(f"{level:g}" for level in levels)
        cause = f"its values are {shown}, as in a map of classes or a trimap"
        raise self._ambiguous(cause, f"foreground=[{ids[0] if ids and ids[0] < 100 else int(peak)}]", "background=[0]")

    def _palette(self) -> Reading:
        survey = self._survey
        black = {index for index, colour in survey.palette.items() if colour == _BLACK}
        background = {0} if 0 in black else black | {0}
        if 0 in survey.palette and 0 not in black:
            # Entry 0 is the background where a tool wrote ids, but an optimiser puts any colour there.
            usual = _majority(survey.border_ids)
            if usual == 0:
                background = {0}
            elif usual in black:
                background = black
            else:
                cause = f"its palette begins with #{survey.palette[0]:06x}, which does not surround its objects"
                raise self._ambiguous(cause, "foreground=[1]", "background=[0]")
        if _VOID in survey.palette and survey.palette.keys() - background - {_VOID} and _VOID not in background:
            self._note('palette entry 255, for "ignore", is read as 0')
            background = background | {_VOID}
        return lambda layers: ~np.isin(self._ids(layers), list(background))

    def _colours(self) -> Reading:
        survey = self._survey
        usual = _majority(survey.border_colours)
        if not survey.black_areas or (usual not in (None, _BLACK) and not survey.border_colours[_BLACK]):
            colour = survey.border_colours.most_common(1)[0][0]
            cause = "it has colours, but not on a black background"
            raise self._ambiguous(cause, "foreground=brightness", f'background=["#{survey.exact_colours[colour]:06x}"]')
        if survey.dimmest is None:
            raise self._ambiguous(
                "its colours are those of a picture, not of areas", "foreground=brightness", "background=[0]"
            )
        full = np.float32(survey.dimmest)

        def objects(layers: Layers) -> np.ndarray:
            high = brightest(layers.colour)
            if survey.lossless:
                return np.minimum(high / full, 1)
            # Compression smears a bright colour into the black beside it, so an edge is measured against its object.
            at_edge = cv2.erode(high, SQUARE) < full / 2
            return np.minimum(high / np.maximum(full, cv2.dilate(high, SQUARE, iterations=2) * at_edge), 1)

        return objects

    def _listed(self, values: Values) -> Reading:
        survey = self._survey
        ids = [value for value in values if isinstance(value, int)]
        colours = [tuple(bytes.fromhex(value[1:])) for value in values if isinstance(value, str)]
        if survey.coloured and not survey.palette:
            if any(ids):
                raise MediaError(f'{self._name}: it holds colours, not ids; list them in the form "#ff0000"')
            colours, ids = colours + [(0, 0, 0)] * len(ids), []
        slack = 0 if survey.lossless else 2 * NOISE

        def listed(layers: Layers) -> np.ndarray:
            found = np.zeros(layers.colour.shape[:2], bool)
            for value in ids:
                found |= np.abs(self._ids(layers).astype(np.float32) - value) <= (
                    NOISE if survey.lossless is False else 0
                )
            for colour in colours:
                found |= (np.abs(np.atleast_3d(layers.colour).astype(np.float32) - colour) <= slack).all(axis=2)
            return found

        return listed

    def _ids(self, layers: Layers) -> np.ndarray:
        return grey(layers) if layers.ids is None else layers.ids

    def _note(self, text: str) -> None:
        self._notes.append(f"{self._name}: {text}; streams.{self._rule.stream}.foreground chooses otherwise")

    def _ambiguous(self, cause: str, *settings: str) -> MediaError:
        examples = " or ".join(f"--set 'streams.{self._rule.stream}.{setting}'" for setting in settings)
        return MediaError(f"{self._name}: {cause}; say which pixels are 1, as with {examples}")


def _opaque(layers: Layers) -> np.ndarray | bool:
    return True if layers.alpha is None else layers.alpha > 0


def _majority(counts: Counter[int]) -> int | None:
    value, count = counts.most_common(1)[0]
    return value if 2 * count > counts.total() else None
