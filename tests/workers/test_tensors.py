"""TensorProto, against the onnx package."""

import hashlib
import pickle
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from loader import ConfigError, DataError, Dataset, Field, Loader, LoaderError, TensorProto
from tests.writers import recordio_frame, singa_frame, tfrecord_frame, write_frames, write_tfrecord

CODES = [code for code in onnx.TensorProto.DataType.values() if code not in (0, 8)]


def values_of(code, shape, seed=0):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    choices = [0, 1] if "2" in dtype.name[-1:] and dtype.itemsize == 1 else [1, 2, 4]
    choices += [-1] * (not dtype.name.startswith(("uint", "bool", "float8_e8")))
    values = np.random.default_rng(seed).choice(choices, shape)
    return (values * (1 + 2j) if dtype.kind == "c" else values).astype(dtype)


def in_typed_field(array, code, name=""):
    return helper.make_tensor(name, code, array.shape, array.reshape(-1))


def same(found, expected):
    return (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def external(location, dims=(2,), **entries):
    tensor = onnx.TensorProto(name="w", data_type=1, dims=dims, data_location=1)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def save(path, message):
    path.write_bytes(message.SerializeToString())
    return path


@pytest.mark.parametrize("code", CODES, ids=onnx.TensorProto.DataType.Name)
def test_every_type_reads_from_either_field_and_onnx_reads_what_we_write(tmp_path, code):
    arrays = [values_of(code, (rows, 3), seed) for seed, rows in enumerate([1, 3, 0, 2, 3, 1])]
    tensors = [in_typed_field(a, code) if i % 2 else numpy_helper.from_array(a) for i, a in enumerate(arrays)]
    path = write_tfrecord(tmp_path / "data", [tensor.SerializeToString() for tensor in tensors])
    (batch,) = Loader(Dataset(path), 6, workers=0)
    for row, array in enumerate(arrays):
        assert same(batch["tensor"][row, : batch.lengths["tensor"][row]], array)
        assert same(TensorProto.from_bytes(tensors[row].SerializeToString()).to_numpy(), array)
        assert (
            TensorProto.from_numpy(array, "x").to_bytes()
            == numpy_helper.from_array(array, "x").SerializeToString()
        )


@pytest.mark.parametrize(
    "frame", [tfrecord_frame, recordio_frame, singa_frame, lambda p: b"sg\1\0" + singa_frame(p)]
)
def test_tensors_are_recognised_in_any_container(tmp_path, frame):
    payloads = [
        numpy_helper.from_array(np.full((2, 4), i, np.float32), f"t{i}").SerializeToString() for i in range(5)
    ]
    path = write_frames(tmp_path / "data", map(frame, payloads))
    with Loader(Dataset(path), 5, workers=2) as loader:
        (batch,) = loader
    assert (batch["tensor"][:, 1, 3].tolist(), batch["name"]) == (
        [0, 1, 2, 3, 4],
        ["t0", "t1", "t2", "t3", "t4"],
    )
    if frame is tfrecord_frame:
        assert Dataset(path, fields=["data"])[1] == {"data": payloads[1]}


def test_single_files_and_sequences_are_told_apart_by_their_bytes(tmp_path):
    tensors = [numpy_helper.from_array(np.array(i, np.float32)) for i in range(3)]
    for number, tensor in enumerate(tensors):
        save(tmp_path / f"input_{number}.pb", tensor)
    sequence = onnx.SequenceProto(name="s", elem_type=1, tensor_values=tensors).SerializeToString()
    (tmp_path / "in order").write_bytes(sequence)
    (tmp_path / "name last").write_bytes(sequence[3:] + sequence[:3])
    (tmp_path / "empty").write_bytes(sequence[:5])
    assert [record["tensor"] for record in Dataset(tmp_path / "input_*.pb")] == [0, 1, 2]
    sequences = Dataset([tmp_path / name for name in ("in order", "empty", "name last")])
    assert next(iter(Loader(sequences, 6, workers=0)))["tensor"].tolist() == [0, 1, 2] * 2

    for read in (TensorProto.read, lambda path: Dataset(path, format="onnx")[0]):
        with pytest.raises(DataError, match=r"For a SequenceProto|segment with no values"):
            read(tmp_path / "in order")

    (tmp_path / "cut").write_bytes(sequence[:-1])
    with pytest.raises(DataError, match=r"record 2, byte \d+: the sequence is cut off") as caught:
        len(Dataset(tmp_path / "cut"))
    (tmp_path / "cut").write_bytes(sequence[: caught.value.offset])
    assert len(Dataset(tmp_path / "cut")) == 2


def test_strings_keep_their_shape_and_other_fields_come_when_asked_for(tmp_path):
    arrays = [np.array([["a", ""], ["naïve", "猫"]], object), np.array([["\0x", "y"]], object)]
    tensors = [numpy_helper.from_array(array, "words") for array in arrays]
    tensors[1].doc_string = "about"
    path = save(tmp_path / "data", onnx.SequenceProto(elem_type=1, tensor_values=tensors))
    (batch,) = Loader(Dataset(path, fields=["tensor", "doc_string", "dims", "data_type"]), 2, workers=0)
    assert (batch["tensor"], batch["doc_string"]) == ([array.tolist() for array in arrays], ["", "about"])
    assert (batch["dims"].tolist(), batch["data_type"].tolist()) == ([[2, 2], [1, 2]], [8, 8])
    assert Dataset(path, fields={"tensor": Field(dtype=bytes, shape=(None,))})[1]["tensor"] == [b"\0x", b"y"]
    written = TensorProto.from_numpy(arrays[1].tolist())
    assert (
        numpy_helper.to_array(onnx.TensorProto.FromString(written.to_bytes())).tolist() == arrays[1].tolist()
    )
    assert written.to_numpy().tolist() == arrays[1].tolist()


def test_segments_are_flat_pieces_with_their_bounds(tmp_path):
    pieces = [
        TensorProto(dims=[3, 3], data_type=22, raw_data=data, segment=bounds)
        for data, bounds in [(b"\x21\x03", (0, 3)), (b"\x54\x76\x1f", (3, 9))]
    ]
    data = Dataset(write_tfrecord(tmp_path / "data", [piece.to_bytes() for piece in pieces]))
    assert [(r["tensor"].tolist(), r["segment"].tolist()) for r in data] == [
        ([1, 2, 3], [0, 3]),
        ([4, 5, 6, 7, -1, 1], [3, 9]),
    ]
    assert (pieces[1].segment, pieces[0].to_numpy().shape, TensorProto().segment) == ((3, 9), (3,), None)


def test_a_field_can_be_changed_and_the_tensor_written_back(tmp_path):
    original = in_typed_field(np.arange(6, dtype=np.float32).reshape(2, 3), 1, "w")
    original.metadata_props.add(key="origin", value="here")
    path = save(tmp_path / "w.pb", original)
    tensor = TensorProto.read(path)
    tensor.name, tensor.doc_string, tensor.dims = "renamed", "a note", (3, 2)
    tensor.float_data[5] = 50
    tensor.write(path)
    loaded = onnx.load_tensor(path)
    assert (loaded.name, loaded.doc_string, loaded.metadata_props[0].value) == ("renamed", "a note", "here")
    assert numpy_helper.to_array(loaded).tolist() == [[0, 1], [2, 3], [4, 50]]
    assert pickle.loads(pickle.dumps(tensor)) == TensorProto.read(path) != TensorProto()

    tensor.set_values(np.array([True], ">?"))
    tensor.write(path)
    tensor.dims = [2]
    with pytest.raises(DataError, match=r"dims \[2\], which need 2 values, but its data is 1 values of bool"):
        tensor.write(path)
    onnx.checker.check_tensor(loaded := onnx.load_tensor(path))
    assert (loaded.name, numpy_helper.to_array(loaded).tolist()) == ("renamed", [True])
    assert list(tmp_path.iterdir()) == [path]


def test_external_data_is_read_beside_its_tensor_and_goes_along_when_written_elsewhere(tmp_path):
    (tmp_path / "model" / "weights").mkdir(parents=True)
    (tmp_path / "model/weights/all.bin").write_bytes(stored := np.arange(6, dtype="<f4").tobytes())
    checksum = hashlib.sha1(stored).hexdigest()
    tensors = [
        external("weights/all.bin", offset=8, length=8, checksum=checksum),
        numpy_helper.from_array(np.ones(2, "f4")),
        external("./weights/all.bin", offset=16),
    ]
    path = write_tfrecord(tmp_path / "model/data", [tensor.SerializeToString() for tensor in tensors])
    with Loader(Dataset(path), 3, workers=2) as loader:
        assert next(iter(loader))["tensor"].tolist() == [[2, 3], [1, 1], [4, 5]]

    tensor = TensorProto.read(save(tmp_path / "model/w.pb", tensors[0]))
    for folder, location in (("model", 1), ("elsewhere", 0)):
        tensor.write(tmp_path / folder / "copy.pb")
        loaded = onnx.load_tensor(tmp_path / folder / "copy.pb")
        assert loaded.data_location == location
        assert numpy_helper.to_array(loaded, str(tmp_path / folder)).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("../secret", {}, "no file within"),
        ("SECRET", {}, "no file within"),
        ("link", {}, "no file within"),
        ("", {}, "no file within"),
        ("absent", {}, "absent: can't be read"),
        ("inside", {"offset": 4, "length": 8}, "ends at byte 12 of .* which has 8"),
        ("inside", {"offset": -4}, "has offset '-4'"),
        ("inside", {"length": 4}, "need 2 values, but its data is 1 values"),
        ("inside", {"checksum": "00"}, "fails its SHA-1"),
    ],
)
def test_external_data_is_confined_to_its_folder_and_checked(tmp_path, location, entries, message):
    (folder := tmp_path / "model").mkdir()
    for path in (tmp_path / "secret", folder / "inside"):
        path.write_bytes(bytes(8))
    (folder / "link").symlink_to(tmp_path / "secret")
    path = save(folder / "w.pb", external(location.replace("SECRET", str(tmp_path / "secret")), **entries))
    for read in (lambda: Dataset(path)[0], lambda: TensorProto.read(path).to_numpy()):
        with pytest.raises(DataError, match=message):
            read()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"dims": [3], "raw_data": bytes(2)},
            r"dims \[3\], which need 3 values, but its data is 2 values of uint8",
        ),
        ({"dims": [2], "int32_data": [1, 2, 3]}, "need 2 values, but its data is 3"),
        ({"dims": [2], "int64_data": [1, 2]}, "need 2 values, but its data is 0"),
        ({"dims": [2], "int32_data": [1, 256]}, "has 256 in int32_data, which is no uint8"),
        ({"dims": [-1, -2], "raw_data": bytes(2)}, "no array can have"),
        ({"dims": [0, 2**62, 4]}, "no array can have"),
        ({"dims": [2], "raw_data": bytes(2), "data_type": 3}, "holds int8, but the schema has uint8"),
        ({"dims": [2], "raw_data": bytes(2), "data_type": 0}, "data_type 0, which is undefined"),
        ({"dims": [1, 2], "raw_data": bytes(2)}, r"has shape \(1, 2\), not \(2,\)"),
    ],
)
def test_a_bad_tensor_is_named_or_skipped(tmp_path, fields, message):
    good, bad = numpy_helper.from_array(np.ones(2, np.uint8)), onnx.TensorProto(**{"data_type": 2} | fields)
    data = Dataset(
        write_tfrecord(tmp_path / "data", [t.SerializeToString() for t in (good, good, bad, good)])
    )
    with pytest.raises(DataError, match=f"record 2, byte .*, field 'tensor': .*{message}"):
        list(Loader(data, 4, workers=0))
    assert next(iter(Loader(data, 4, on_error="skip", workers=0))).mask.tolist() == [True, True, False, True]


def test_damaged_files_give_only_our_own_errors(tmp_path):
    rng = random.Random(0)
    tensors = [in_typed_field(values_of(code, (2, 3)), code, "w") for code in CODES] + [
        external("x", offset=1)
    ]
    tensors += [numpy_helper.from_array(values_of(code, (3,))) for code in CODES]
    tensors += [onnx.SequenceProto(elem_type=1, tensor_values=[tensor] * 2) for tensor in tensors[::4]]
    outcomes = set()
    for number in range(1000):
        data = bytearray(rng.choice(tensors).SerializeToString())
        for _ in range(rng.randint(1, 2)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 3, 8, 26, 0x7F, 0xFF, rng.randrange(256)])
        (path := tmp_path / f"{number}.pb").write_bytes(data)
        for read in (
            lambda path: list(Loader(Dataset(path), 2, workers=0, timeout=0.01)),
            lambda path: TensorProto.read(path).to_numpy(),
        ):
            try:
                outcomes.add(read(path) is not None)
            except LoaderError:
                outcomes.add(False)
    assert outcomes == {True, False}


def test_a_wrong_field_or_value_is_explained_and_changes_nothing():
    tensor = TensorProto.from_numpy(np.ones(2))
    with pytest.raises(AttributeError, match=r"no field 'dim'. Did you mean 'dims'"):
        tensor.dim = [2]
    with pytest.raises(ConfigError, match="dims can't be"):
        tensor.dims = [1, "two"]
    with pytest.raises(ConfigError, match="no type for these values"):
        tensor.set_values(np.zeros(1, "datetime64[s]"))
    assert tensor == TensorProto.from_numpy(np.ones(2))
