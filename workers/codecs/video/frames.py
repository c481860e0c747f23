"""Finds frames by their numbers in one video file, and decodes as few others as it can.

A frame's number is its place in what a full decode gives. Packets are stored in another order, so the
numbers come from sorting their times.
"""

import bisect
import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from workers.codecs.media import MediaError, MediaFile
from workers.columns.column import Array, offsets_of
from workers.common.limits import Limits

# Not all that FFmpeg knows: some formats, such as playlists, would make it open other files and URLs.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif", "protocol_whitelist": "none"}

_REORDERING = 32  # packets, which is more than any codec holds a frame back for


@contextmanager
def opened_video(file: MediaFile, limits: Limits) -> Iterator["VideoFile"]:
    import av

    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    try:
        # Opening decodes a frame or two, so the limit goes with it.
        options = {"max_pixels": str(min(limits.pixels, 2**31 - 1))}
        with av.open(
            file, "r", options=options, container_options=_OPTIONS, metadata_errors="ignore"
        ) as container:
            yield VideoFile(container, size, limits)
    except (av.FFmpegError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        raise MediaError(f"is cut off or damaged, or is no video: {cause}. Copy or convert it.") from None


class VideoFile:
    def __init__(self, container: Any, size: int, limits: Limits) -> None:
        self._container, self._limits = container, limits
        self._stream = stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise MediaError("has no video that FFmpeg can decode. Remove the record, or convert the file.")
        self._decoder = decoder = stream.codec_context
        if decoder.width * decoder.height > limits.pixels:
            raise MediaError(
                f"has frames of {decoder.height:,} by {decoder.width:,} pixels, {limits.exceeded('pixels')}"
            )
        decoder.thread_count = 1  # the workers have the cores
        decoder.options = {"max_pixels": str(min(limits.pixels, 2**31 - 1))}
        # MP4 and MOV list their packets. Other files have to be read through.
        self._is_listed = "mp4" in container.format.name and 0 < stream.frames == len(stream.index_entries)
        self._entries = list(stream.index_entries) if self._is_listed else self._all_packets()
        if self._is_listed and self._entries[-1].pos + self._entries[-1].size > size:
            raise MediaError("is cut off: it is shorter than its index says. Copy it again.")
        self._keys = [place for place, entry in enumerate(self._entries) if entry.is_keyframe or not place]
        self._shown_before = offsets_of([not entry.is_discard for entry in self._entries])
        self.count = int(self._shown_before[-1])
        if not self.count:
            raise MediaError("has no frames. Remove the record.")

    def frames(self, numbers: list[int]) -> dict[int, Array]:
        """As RGB, for ascending numbers."""
        from av.video.reformatter import VideoReformatter

        found, to_rgb, size = dict[int, Array](), VideoReformatter(), None

        def keep(number: int, frame: Any) -> None:
            nonlocal size
            size = size or (frame.width, frame.height)  # which may change within a stream
            if (needed := 3 * size[0] * size[1] * len(numbers)) > self._limits.record_size:
                raise MediaError(f"gives {needed:,} bytes of frames, {self._limits.exceeded('record_size')}")
            found[number] = to_rgb.reformat(frame, *size, "rgb24", threads=1).to_ndarray()

        for run in self._runs(numbers):
            for number, frame in self._sought(run):
                keep(number, frame)
        if missed := [number for number in numbers if number not in found]:
            for number, frame in self._counted(missed):
                keep(number, frame)
        return found

    def _runs(self, numbers: list[int]) -> Iterator[list[int]]:
        """Another starts wherever there is a keyframe to seek to between two numbers."""
        breaks = [
            n
            for n in range(1, len(numbers))
            if self._shown_before[self._key_for(numbers[n])] > numbers[n - 1] + 1
        ]
        return (numbers[start:stop] for start, stop in itertools.pairwise([0, *breaks, len(numbers)]))

    def _key_for(self, number: int) -> int:
        return self._keys[bisect.bisect_right(self._keys, number, key=self._shown_before.__getitem__) - 1]

    def _sought(self, numbers: list[int]) -> Iterator[tuple[int, Any]]:
        """From the keyframe before them. It misses those whose packets' times don't tell."""
        if self._container.format.name == "avi" and self._decoder.has_b_frames:  # which stores no times
            return
        key, last = (
            self._key_for(numbers[0]),
            int(np.searchsorted(self._shown_before, numbers[-1], side="right")),
        )
        while True:
            packets = list(itertools.islice(self._packets_from(key), last + _REORDERING - key))
            times = [packet.pts for packet in packets if not packet.is_discard]
            first = int(self._shown_before[key])
            if None in times or len(set(times)) < len(times) or len(times) <= numbers[-1] - first:
                return
            times.sort()
            # A frame that is stored after a keyframe, but shown before it, may need the earlier ones.
            if not key or times[numbers[0] - first] >= packets[0].pts:
                break
            key = self._keys[self._keys.index(key) - 1]
        wanted = {times[number - first]: number for number in numbers}
        for frame in self._decoded(packets, set(wanted)):
            if frame.pts in wanted:
                yield wanted.pop(frame.pts), frame
                if not wanted:
                    return

    def _counted(self, numbers: list[int]) -> Iterator[tuple[int, Any]]:
        """From the start. Some packets give no frame, and then the last stands for those that are lacking."""
        left, frame = numbers[::-1], None
        for number, frame in enumerate(self._decoded(self._packets_from(0))):
            if number == left[-1]:
                yield left.pop(), frame
                if not left:
                    return
        if frame is None:
            raise MediaError("is damaged: none of its frames can be decoded. Copy it again.")
        yield from ((number, frame) for number in left)

    def _decoded(self, packets: Any, times: set[int] | None = None) -> Iterator[Any]:
        """With `times`, it passes over the other frames unless something refers to them."""
        decoder = self._decoder
        decoder.flush_buffers()
        most = self._limits.seconds * min(self._stream.guessed_rate or 30, 240)
        may_skip = times is not None and decoder.name in ("h264", "mpeg4", "mpeg2video")
        for count, packet in enumerate(itertools.chain(packets, [None])):
            if count > most:
                raise MediaError(
                    f"takes too many seconds of video to reach a clip, {self._limits.exceeded('seconds')}"
                )
            is_spare = may_skip and packet is not None and packet.pts not in (times or ())
            decoder.skip_frame = "NONREF" if is_spare else "DEFAULT"
            for frame in decoder.decode(packet):
                if frame.is_corrupt:
                    raise MediaError("is damaged: a frame can't be decoded whole. Copy it again.")
                yield frame

    def _packets_from(self, key: int) -> Iterator[Any]:
        if not self._is_listed:
            return itertools.islice(self._entries, key, None)
        entry, following = self._entries[key], bisect.bisect_right(self._keys, key)
        end = self._entries[self._keys[following] - 1 if following < len(self._keys) else -1]
        # A seek goes by the times that frames are shown at, and the index has those that they are decoded at.
        for time in (end.timestamp, entry.timestamp):
            self._container.seek(time, stream=self._stream)
            packets = itertools.dropwhile(lambda packet: packet.pos < entry.pos, self._demuxed())
            if (first := next(packets, None)) is not None and first.pos == entry.pos:
                return itertools.chain([first], packets)
        raise MediaError("is damaged: a keyframe is not where its index says. Copy it again.")

    def _demuxed(self) -> Iterator[Any]:
        return (packet for packet in self._container.demux(self._stream) if packet.size)

    def _all_packets(self) -> list[Any]:
        packets, size = [], 0
        for packet in self._demuxed():
            packets.append(packet)
            if (size := size + packet.size) > self._limits.record_size:
                problem = f"has no index of its frames, as MP4 has, and takes {size:,} bytes or more"
                raise MediaError(f"{problem}, {self._limits.exceeded('record_size')}")
        return packets
