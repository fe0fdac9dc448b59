"""One stream of a file as decoded frames with exact times. All times here are container times, in seconds."""

from __future__ import annotations

import bisect
import heapq
import itertools
from array import array
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import av
import numpy as np

from latentstore.errors import MediaError
from latentstore.media import limits
from latentstore.media.container import FilePath, best_stream, damaged, is_image, open_container
from latentstore.timeline import exact_rate

# Some formats land after the time asked for, so a seek is tried again from further back.
_SEEK_MARGINS_SECONDS = (1, 15, 120)
_PACKETS_FOR_RATE = 120
_MAX_REORDER = 16
_MAX_BAD_SOUND_PACKETS = 8


class Timed(NamedTuple):
    """`item` is shown or heard from `time`. It lasts until the next one, or until `end` if it is the last."""

    time: Fraction
    end: Fraction
    item: Any


class Track:
    """The best "video" or "audio" stream of a file. It holds nothing open: each pass opens the file anew."""

    def __init__(self, path: FilePath, kind: str, name: str) -> None:
        self.path, self.kind, self.name = path, kind, name
        self.notes: list[str] = []
        self.failed_packets = 0

    def frames(self, start: Fraction | None = None) -> Generator[Timed, None, None]:
        """Frames in the order shown, from the stream's beginning or from some time at or before `start`."""
        for margin in _SEEK_MARGINS_SECONDS if start is not None else ():
            assert start is not None
            with closing(self._pass(start - margin)) as frames:
                first = next(frames, None)
                if first is not None and first.time <= start:
                    yield first
                    yield from frames
                    return
        yield from self._pass(None)

    def note(self, text: str) -> None:
        if f"{self.name}: {text}" not in self.notes:
            self.notes.append(f"{self.name}: {text}")

    def _stream(self, container: Any) -> Any:
        stream = best_stream(container, self.kind)
        if stream is None:
            raise MediaError(f"{self.name}: the file has no {self.kind} stream; check that it is the right file")
        if stream.codec_context is None:
            raise MediaError(f"{self.name}: FFmpeg has no decoder for its {self.kind}; re-encode the file")
        return stream

    def _end(self, time: Fraction, frame: Any) -> Fraction:
        return time + Fraction(frame.samples, frame.sample_rate)

    def _decoder(self, stream: Any) -> Any:
        # Ingest runs clips side by side, and threaded decoders lose some reports of damage.
        stream.codec_context.thread_count = 1
        return stream.codec_context

    def _pass(self, seek: Fraction | None) -> Generator[Timed, None, None]:
        """One pass from `seek`; empty if the file cannot be sought there, or need not be."""
        with open_container(self.path, self.name) as container:
            stream = self._stream(container)
            tick = stream.time_base
            packets = _packets(container, stream)
            if seek is not None:
                if stream.start_time is None or seek <= stream.start_time * tick:
                    return
                try:
                    container.seek(int(seek / tick), stream=stream)
                except (av.FFmpegError, OverflowError):
                    return
                packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, packets)
            frames = self._decode(stream, packets, sought=seek is not None)
            shuffled = _has_only_decoding_times(container, stream)
            # These formats store no times. FFmpeg counts them up, and miscounts where the sample rate changes.
            counted = container.format.name in ("mp3", "aac")
            last: Timed | None = None
            for stamp, frame in _sort_stamps(frames) if shuffled else ((frame.pts, frame) for frame in frames):
                if stamp is None and last is None and seek is not None:
                    return
                if counted and last and not self.failed_packets:
                    stamp = None
                time = stamp * tick if stamp is not None else last.end if last else Fraction(0)
                if last and not -1 <= time - last.time <= limits.MAX_GAP_SECONDS:
                    raise MediaError(
                        f"{self.name}: its {self.kind} timestamps jump from {float(last.time):.2f} s to "
                        f"{float(time):.2f} s, as in files joined end to end; re-encode it, or split it there"
                    )
                last = Timed(time, self._end(time, frame), frame)
                yield last
            # FLAC has no byte lengths to check, but it does have an exact count of samples.
            exact = container.format.name == "flac" and stream.duration
            if exact and last and last.end < stream.duration * tick:
                raise damaged(self.name, f"it ends at {float(last.end):.2f} s of {float(stream.duration * tick):.2f} s")

    def _decode(self, stream: Any, packets: Iterable[Any], sought: bool) -> Iterator[Any]:
        """Damage is reported, except before the first key frame, where it is a recording that began in mid-stream."""
        decoder, tick, video = self._decoder(stream), stream.time_base, self.kind == "video"
        # A key frame that is damaged loses its flag, but not its entry in the index.
        index = stream.index_entries
        keyed = video and stream.container.format.name.startswith("mov") and len(index) > 0 and index[0].is_keyframe
        begun, failures = False, 0
        for packet in packets:
            if not packet.size and packet.dts is not None:
                continue  # A placeholder for a dropped frame; an empty packet would end the decoder.
            keyed = keyed or (video and packet.is_keyframe)
            try:
                frames = decoder.decode(packet)
                bad = video and (packet.is_corrupt or any(frame.is_corrupt for frame in frames))
            except av.FFmpegError:
                bad = True
            if not bad:
                begun = begun or bool(frames)
                yield from frames
                continue
            self.failed_packets += 1
            if video and sought and not begun:
                return  # The seek landed badly.
            if begun or keyed:
                failures += 1
                if video or failures > _MAX_BAD_SOUND_PACKETS:
                    where = "at its end" if packet.pts is None else f"near {float(packet.pts * tick):.2f} s"
                    raise damaged(self.name, f"its {self.kind} does not decode {where}")
                self.note("a few sound packets do not decode; silence takes their place")
            elif video:
                self.note("its first frames do not decode; the clip begins at the first that does")


class VideoTrack(Track):
    """A video stream or an image, with what its first frame and first packets tell."""

    def __init__(self, path: FilePath, name: str) -> None:
        super().__init__(path, "video", name)
        with open_container(path, name) as container:
            stream = self._stream(container)
            context = stream.codec_context
            limits.check_size(context.height, context.width, name)
            self.is_image = is_image(container)
            self.demuxer: str = container.format.name.split(",")[0]
            self.codec: str = context.codec.canonical_name
            self.profile: str | None = context.profile
            self.pixel_aspect: Fraction = stream.sample_aspect_ratio or Fraction(1)
            self.claimed_seconds = Fraction(container.duration or 0, av.time_base)
            self._tick: Fraction = stream.time_base
            known = self.demuxer == "mov" and stream.start_time is not None and stream.duration
            self._declared_end = (stream.start_time + stream.duration) * self._tick if known else None
            declared = (stream.guessed_rate, stream.average_rate)
            packets = list(_stamps(itertools.islice(_packets(container, stream), _PACKETS_FOR_RATE)))
        self.fps = _nominal_rate(declared, [stamp * self._tick for stamp, _ in packets if stamp is not None])
        with closing(self.frames()) as frames:
            first = next(frames, None)
        if first is None:
            raise damaged(name, f"no picture decodes (pictures past {limits.MAX_PIXELS:,} pixels never do)")
        self.first: Timed = first

    def __len__(self) -> int:
        """The count of frames, from the packets alone."""
        return len(self._index[0])

    def timing(self, number: int) -> Timed:
        """A frame's time, with its number as the item. The first call reads the file through, but decodes nothing."""
        stamps, last_length = self._index
        stamp = int(stamps[number])
        time = self.first.time + (number / self.fps if stamp < 0 else stamp * self._tick)
        return Timed(time, self._shown_until(time, last_length), number)

    def count_before(self, time: Fraction) -> int:
        """How many frames begin before `time`."""
        return bisect.bisect_left(range(len(self)), time, key=lambda number: self.timing(number).time)

    @cached_property
    def _index(self) -> tuple[np.ndarray, int]:
        """Ticks since the first frame, ascending (all -1 if the file lacks timestamps), and the last frame's length."""
        zero, stamps, last = round(self.first.time / self._tick), array("q"), (-1, 0)
        with open_container(self.path, self.name) as container:
            for stamp, length in _stamps(_packets(container, self._stream(container))):
                if stamp is None or stamp >= zero:
                    stamps.append(-1 if stamp is None else stamp - zero)
                    last = max(last, (stamps[-1], length))
        ordered = np.sort(np.frombuffer(stamps, np.int64))
        return (np.full_like(ordered, -1), 0) if len(ordered) and ordered[0] < 0 else (ordered, last[1])

    def _end(self, time: Fraction, frame: Any) -> Fraction:
        return self._shown_until(time, frame.duration or 0)

    def _shown_until(self, time: Fraction, ticks: int) -> Fraction:
        end = time + ticks * self._tick
        if self._declared_end is not None:
            end = min(end, self._declared_end)  # MP4 lists lengths in decoding order, so this may be another frame's.
        return max(end, time + 1 / self.fps)

    def _decoder(self, stream: Any) -> Any:
        decoder = stream.codec_context
        libvpx = {"vp8": "libvpx", "vp9": "libvpx-vp9"}.get(self.codec)
        # FFmpeg's own VP8 and VP9 decoders drop WebM's alpha plane.
        if libvpx in av.codecs_available and "1" in (
            v for k, v in stream.metadata.items() if k.lower() == "alpha_mode"
        ):
            decoder = av.CodecContext.create(str(libvpx), "r")
        decoder.thread_count = 1
        # Unless strict, these two decoders return half a picture from half a file.
        strict = self.is_image and self.codec in ("mjpeg", "png")
        decoder.options = {"max_pixels": str(2 * limits.MAX_PIXELS), "err_detect": "explode" if strict else "0"}
        return decoder


def _has_only_decoding_times(container: Any, stream: Any) -> bool:
    """In AVI the n-th frame shown takes the n-th packet's time; a decoder hands those times back shuffled."""
    return container.format.name == "avi" and stream.type == "video"


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    restamp = _has_only_decoding_times(container, stream)
    for packet in container.demux(stream):
        if restamp:
            packet.pts = packet.dts
        yield packet


def _stamps(packets: Iterable[Any]) -> Iterator[tuple[int | None, int]]:
    """The time and length, in ticks, of each packet that will be shown."""
    return ((packet.pts, packet.duration or 0) for packet in packets if packet.size and not packet.is_discard)


def _sort_stamps(frames: Iterator[Any]) -> Iterator[tuple[int | None, Any]]:
    stamps: list[int] = []
    waiting: deque[Any] = deque()
    for frame in itertools.chain(frames, [None]):
        if frame is not None:
            waiting.append(frame)
            if frame.pts is not None:
                heapq.heappush(stamps, frame.pts)
        while len(waiting) > (0 if frame is None else _MAX_REORDER):
            yield heapq.heappop(stamps) if stamps else None, waiting.popleft()


def _nominal_rate(declared: Iterable[Fraction | None], times: list[Fraction]) -> Fraction:
    """The first declared rate that the usual gap between frames bears out, or else the rate of that gap."""
    rates = [exact_rate(float(rate)) for rate in declared if rate and rate > Fraction(1, limits.MAX_GAP_SECONDS)]
    gaps = sorted(b - a for a, b in itertools.pairwise(sorted(set(times))))
    if not gaps:
        return next((rate for rate in rates if rate <= limits.MAX_FPS), Fraction(25))
    usual, mean = 1 / gaps[len(gaps) // 2], len(gaps) / sum(gaps, Fraction(0))
    for rate in rates:
        if abs(rate / usual - 1) < 0.1 or abs(rate / mean - 1) < 0.02:
            return rate if rate.denominator <= 1001 else Fraction(round(rate) or rate)
    # Timestamps in whole milliseconds make the mean the better measure of a steady rate.
    measured = mean if abs(mean / usual - 1) < 0.1 else usual
    return Fraction(round(measured)) if measured >= 5 else measured
