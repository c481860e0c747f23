import functools
import io
import random

import av
import numpy as np
import pytest

from loader import (
    ConfigError,
    DataError,
    Dataset,
    File,
    Image,
    Loader,
    Normalize,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    Video,
)
from tests.helpers import digests
from tests.media import frames_of, video_file
from tests.stores import Front, files_in


def trimmed():
    """As `ffmpeg -ss -c copy` leaves it: the first frames are needed, but not shown."""
    with (
        av.open(io.BytesIO(video_file(bf="2"))) as source,
        av.open(out := io.BytesIO(), "w", "mp4") as target,
    ):
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                shift = 5 * packet.duration
                packet.stream, packet.pts, packet.dts = stream, packet.pts - shift, packet.dts - shift
                target.mux(packet)
    return out.getvalue()


KINDS = {
    "h264": lambda: video_file(bf="3", b_strategy="0"),
    "open groups": lambda: video_file(
        **{"x264-params": "open-gop=1:bframes=3:b-adapt=0:keyint=10:scenecut=0"}
    ),
    "uneven times": lambda: video_file(times=[n * (n + 1) // 2 for n in range(40)]),
    "late start": lambda: video_file(times=range(100, 140)),
    "trimmed": trimmed,
    "fragments": lambda: video_file(muxing={"movflags": "frag_keyframe"}),
    "h265": lambda: video_file(codec="libx265", **{"x265-params": "log-level=none:keyint=10:pools=1"}),
    "matroska": lambda: video_file(format="matroska", bf="2"),
    "webm": lambda: video_file(format="webm", codec="libvpx-vp9", deadline="realtime"),
    "avi": lambda: video_file(format="avi", codec="mpeg4"),
    "avi with b-frames": lambda: video_file(format="avi", codec="mpeg4", bf="2"),
    "transport stream": lambda: video_file(format="mpegts", codec="mpeg2video", bf="2"),
}


@functools.cache
def made(kind):
    return KINDS[kind]()


def decoded(files, *ops, **options):
    return Dataset.from_arrays({"video": files}, fields={"video": Video(None, *ops, **options)})


def whole(data, **options):
    return next(iter(Loader(data, len(data), workers=0, **options)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_clip_from_anywhere_has_the_frames_of_a_full_decode(kind):
    frames = frames_of(made(kind))
    for start in range(len(frames)):
        numbers = np.minimum(start + np.arange(3) * 2, len(frames) - 1)
        assert np.array_equal(
            decoded([made(kind)], frames=3, stride=2, start=start)[0]["video"], frames[numbers]
        )
    batch = whole(decoded([made(kind)] * 8, frames=2, stride=5, clips=3))
    numbers = batch.extras["frame_numbers"]["video"]
    assert (
        numbers.shape == (8, 3, 2) and (np.diff(numbers) == 5).all() and len(np.unique(numbers[..., 0])) > 10
    )
    assert np.array_equal(batch["video"], frames[numbers])


@pytest.mark.parametrize("kind", ["h264", "open groups", "trimmed", "matroska", "avi", "webm"])
def test_it_decodes_from_a_keyframe_near_the_clip(kind, monkeypatch):
    from workers.codecs.video.frames import VideoFile

    given, real = [], VideoFile._decoded
    monkeypatch.setattr(
        VideoFile,
        "_decoded",
        lambda self, packets, *rest: real(self, (given.append(p) or p for p in packets), *rest),
    )
    decoded([made(kind)], frames=1, start=33)[0]
    assert 0 < len(given) < 20


def test_even_clips_span_the_video_and_a_short_one_repeats_its_last_frame():
    def numbers(**options):
        return whole(decoded([made("h264")], **options)).extras["frame_numbers"]["video"][0].tolist()

    assert numbers(frames=2, clips=3, start="even") == [[0, 1], [19, 20], [38, 39]]
    assert numbers(frames=2, stride=3, start="even") == [18, 21]
    assert numbers(frames=2, clips=2, stride=2, start=4) == [[4, 6], [8, 10]]
    assert numbers(frames=4, stride=30) == [0, 30, 39, 39]


def test_all_frames_get_one_draw_of_the_ops_which_is_an_images():
    ops = RandomResizedCrop((20, 24)), RandomFlip(), Normalize(0.5, 0.25)
    batch = whole(decoded([made("h264")] * 6, *ops, frames=3, clips=2, start=7))
    assert (batch["video"].shape, batch["video"].dtype) == ((6, 2, 3, 20, 24, 3), np.float32)
    for number, frame in enumerate(frames_of(made("h264"))[7:13]):
        images = Dataset.from_arrays({"video": np.stack([frame] * 6)}, fields={"video": Image(None, *ops)})
        assert np.array_equal(batch["video"][:, number // 3, number % 3], whole(images)["video"])


def test_videos_of_different_sizes_are_padded_by_every_executor():
    data = decoded([made("h264"), video_file(9, size=(32, 96))] * 2, Resize(16), frames=2)
    assert whole(data).lengths["video"].tolist() == [[16, 21], [16, 48]] * 2
    found = [
        digests(Loader(data, 3, **each)) for each in ({"workers": 0}, {"executor": "threads"}, {"workers": 1})
    ]
    assert found[0] == found[1] == found[2]


def test_a_remote_video_is_read_by_ranges(tmp_path):
    def noise(number, *size):
        return np.random.default_rng(number).integers(0, 256, (*size, 3), np.uint8)

    (tmp_path / "a.mp4").write_bytes(
        data := video_file(700, size=(96, 128), scene=noise, qp="0", preset="ultrafast")
    )
    with Front(files_in(tmp_path)) as server:
        clips = Dataset.from_arrays({"path": ["a.mp4"]}).decode(
            video=Video(File("path", f"http://{server.address}/"), frames=2, start=500)
        )
        assert np.array_equal(clips[0]["video"], frames_of(data)[500:502])
        assert server.sent.total() < len(data) / 4


def test_damage_is_a_bad_record_or_changes_no_shape():
    data, rng = made("h264"), random.Random(0)
    files = [data[: len(data) // 2], b"", b"text" * 99, made("avi")[:300]]
    for _ in range(60):
        place = rng.randrange(len(data))
        files.append(data[:place] + rng.randbytes(8) + data[place + 8 :])
    batch = whole(decoded(files, Resize((8, 8)), frames=40), on_error="skip", max_skipped=None)
    assert not batch.mask[:4].any() and batch.mask.sum() < 50
    with pytest.raises(DataError, match=r"record 0, field 'video': is cut off or damaged"):
        decoded(files, frames=1)[0]


def test_a_playlist_in_the_data_opens_nothing(tmp_path):
    (tmp_path / "a.ts").write_bytes(made("transport stream"))
    with Front(files_in(tmp_path)) as server:
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nhttp://{server.address}/a.ts\n#EXT-X-ENDLIST\n"
        for text in (hls, f"ffconcat version 1.0\nfile '{tmp_path}/a.ts'\n"):
            with pytest.raises(DataError, match="is no video"):
                decoded([text.encode()], frames=1)[0]
        assert server.sent.total() == 0


@pytest.mark.parametrize(("limit", "value"), [("PIXELS", 3_000), ("SECONDS", 1), ("RECORD_SIZE", 20_000)])
def test_what_is_past_a_limit_is_refused(limit, value, monkeypatch):
    monkeypatch.setenv(f"SHARDLOADER_MAX_{limit}", str(value))
    with pytest.raises(DataError, match=f"SHARDLOADER_MAX_{limit}"):
        decoded([video_file(g="250")], frames=3, start=37)[0]


def test_a_mistake_is_explained():
    with pytest.raises(ConfigError, match=r"start is 'center'. Give 'random', 'even'"):
        Video("a", frames=1, start="center")
    with pytest.raises(ConfigError, match="frames is 0"):
        Video("a", frames=0)
