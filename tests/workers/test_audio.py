import gzip
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr

from loader import Audio, Buckets, ConfigError, DataError, Dataset, File, Loader
from loader.cluster.connect import CONNECTION
from loader.executors.remote import RayExecutor
from loader.executors.startup import StartupExecutor
from loader.iterator import session_of
from tests.helpers import digests
from tests.media import samples_of, sound_file, tone
from tests.stores import Front, files_in

KINDS = [
    ("WAV", "PCM_16"),
    ("WAV", "FLOAT"),
    ("FLAC", "PCM_24"),
    ("OGG", "VORBIS"),
    ("OGG", "OPUS"),
    ("MP3", None),
]
each_kind = pytest.mark.parametrize(("format", "subtype"), KINDS)


def decoded(files, **options):
    return Dataset.from_arrays({"audio": files}, fields={"audio": Audio(**options)})


def whole(data, **options):
    return next(iter(Loader(data, len(data), workers=0, **options)))


@each_kind
def test_it_gives_what_soundfile_and_soxr_do(format, subtype):
    data = sound_file(tone(1.5, 48_000, 2), 48_000, format, subtype)
    both = samples_of(data)
    assert np.array_equal(decoded([data], mono=False)[0]["audio"], both)
    assert np.array_equal(decoded([data])[0]["audio"], both.mean(axis=1))
    resampled = decoded([data], sample_rate=16_000)[0]["audio"]
    assert resampled.dtype == np.float32
    assert np.array_equal(resampled, soxr.resample(both.mean(axis=1), 48_000, 16_000))


def test_a_batch_is_padded_and_has_lengths_and_rates():
    batch = whole(
        decoded(
            [sound_file(tone(0.5)), sound_file(tone(0.25, 8_000), 8_000), sound_file(tone(0), format="WAV")]
        )
    )
    assert batch["audio"].shape == (3, 8_000) and not batch["audio"][1, 2_000:].any()
    assert batch.lengths["audio"].tolist() == [8_000, 2_000, 0]
    assert batch.extras["sample_rate"]["audio"].tolist() == [16_000, 8_000, 16_000]


@each_kind
def test_a_crop_is_that_part_of_the_whole_and_moves_with_the_epoch(format, subtype):
    data = sound_file(tone(9), 16_000, format, subtype)
    samples, loader, starts = (
        samples_of(data)[:, 0],
        Loader(decoded([data] * 20, crop=0.5), 20, workers=0),
        [],
    )
    for batch in (*loader, *loader):
        for row, start in zip(batch["audio"], batch.extras["start"]["audio"], strict=True):
            starts.append(first := round(start * 16_000))
            assert np.allclose(row, samples[first : first + 8_000], atol=0.02 if subtype == "OPUS" else 1e-6)
    assert len(set(starts)) == 40 and min(starts) < 20_000 and max(starts) > 110_000


def test_a_resampled_crop_has_its_exact_length_and_a_short_sound_is_whole():
    files = [
        sound_file(tone(seconds, rate), rate) for seconds, rate in ((2, 44_100), (2, 11_025), (0.1, 8_000))
    ]
    batch = whole(decoded(files, crop=0.333, sample_rate=16_000))
    assert batch.lengths["audio"].tolist() == [5_328, 5_328, 1_600]


@pytest.fixture
def manifest(tmp_path):
    """As NeMo has it, with segments of one long file."""
    (tmp_path / "long.wav").write_bytes(sound_file(tone(200), format="WAV"))
    rows = [
        {"audio_filepath": "long.wav", "offset": 60 * n, "duration": 0.5 + n, "text": "a"} for n in range(3)
    ]
    rows[1]["audio_filepath"] = str(tmp_path / "long.wav")
    (tmp_path / "manifest.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "manifest.json"


def test_a_nemo_manifest_gives_its_segments(manifest):
    data = Dataset(manifest).decode(audio=Audio(File("audio_filepath"), sample_rate=16_000))
    samples = samples_of((manifest.parent / "long.wav").read_bytes())[:, 0]
    for n, record in enumerate(data):
        assert np.array_equal(record["audio"], samples[960_000 * n :][: 8_000 + 16_000 * n])
    assert np.array_equal(pickle.loads(pickle.dumps(data))[2]["audio"], data[2]["audio"])
    first = Dataset(manifest).decode(audio=Audio(File("audio_filepath"), offset=0, duration=1))
    assert np.array_equal(first[2]["audio"], samples[:16_000])


def test_every_executor_gives_the_same_batches_by_length(manifest):
    data = Dataset(manifest).decode(audio=Audio(File("audio_filepath"), crop=1.0))
    options = [{"workers": 0}, {"executor": "threads"}, {"workers": 1}]
    found = [digests(Loader(data, 2, shuffle=True, batching=Buckets("audio"), **each), 2) for each in options]
    assert found[0] == found[1] == found[2]


def test_only_the_part_of_a_remote_file_is_fetched(manifest):
    with Front(files_in(manifest.parent)) as server:
        data = Dataset.from_arrays({"path": ["long.wav", "gone.wav"]})
        data = data.decode(audio=Audio(File("path", f"http://{server.address}/"), offset=150, duration=1))
        assert np.array_equal(
            data[0]["audio"], samples_of((manifest.parent / "long.wav").read_bytes())[2_400_000:2_416_000, 0]
        )
        assert server.sent.total() < 0.4 * (manifest.parent / "long.wav").stat().st_size
        with pytest.raises(DataError, match=r"record 1, .*gone\.wav', and there is no such file"):
            data[1]


def test_hugging_faces_audio_column_is_read_as_it_is(tmp_path):
    column = pa.array([{"bytes": sound_file(tone(0.1)), "path": "a.flac"}])
    pq.write_table(pa.table({"audio": column}), tmp_path / "train.parquet")
    assert Dataset(tmp_path).decode(audio=Audio())[0]["audio"].shape == (1_600,)


@each_kind
def test_a_file_that_is_cut_off_is_a_bad_record(format, subtype):
    data = sound_file(tone(6), 16_000, format, subtype)
    files = decoded([data, data[: len(data) * 2 // 3], gzip.compress(data), b""])
    with pytest.raises(DataError, match=r"record 1, field 'audio': is (cut off|damaged)"):
        files[1]
    assert whole(files, on_error="skip").mask.tolist() == [True, False, False, False]


def test_a_wav_that_was_written_to_a_pipe_is_whole():
    data = bytearray(sound_file(tone(1), format="WAV"))
    data[4:8] = data[40:44] = b"\xff" * 4
    assert len(decoded([bytes(data)])[0]["audio"]) == 16_000


def test_what_is_past_a_limit_or_the_end_is_refused_before_it_is_decoded(monkeypatch):
    data = sound_file(tone(3))
    monkeypatch.setenv("SHARDLOADER_MAX_SECONDS", "2")
    assert len(decoded([data], crop=2)[0]["audio"]) == 32_000
    assert len(decoded([data], offset=2.5, duration=9)[0]["audio"]) == 8_000
    monkeypatch.setattr(soundfile.SoundFile, "read", None)
    with pytest.raises(DataError, match=r"3 seconds of sound, .*SHARDLOADER_MAX_SECONDS"):
        decoded([data])[0]
    with pytest.raises(DataError, match=r"has 3\.000 seconds, so offset 3\.0"):
        decoded([data], offset=3)[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Audio(crop=0), "crop is 0"),
        (lambda: Audio(sample_rate=0.5), "sample_rate is 0.5"),
        (lambda: Audio(samplerate=1), "Did you mean 'sample_rate'"),
        (lambda: decoded(["a.wav"]).schema, r"Audio\(File\('audio'\)"),
        (lambda: decoded([b""], offset="start").schema, "no field 'start'"),
    ],
)
def test_a_mistake_is_explained(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_the_default_executor_decodes_only_in_processes_that_may_crash(manifest, monkeypatch):
    monkeypatch.setattr(type(CONNECTION), "would_start_ray", True)
    table = Dataset(manifest)
    sounds = table.decode(audio=Audio(File("audio_filepath"))).select([0])
    with Loader(table, 1) as plain, Loader(sounds, 1) as decoding:
        assert isinstance(session_of(plain).executor(), StartupExecutor)
        assert isinstance(session_of(decoding).executor(), RayExecutor)
