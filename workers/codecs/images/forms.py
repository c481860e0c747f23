"""Works out from a field's type how its images are stored."""

import functools

import numpy as np

from workers.codecs.images.probe import Form
from workers.common.errors import ConfigError
from workers.common.terminal import warn
from workers.native import kernels
from workers.schema.schema import FieldSpec

_PLANAR_PAYLOADS = ("datum", "record", "early_record", "record_proto", "image_record")


def form_of(spec: FieldSpec, mode: str) -> Form:
    form, *others = {_form_in(payload, spec, mode) for payload in spec.payloads}
    if others:
        raise ConfigError(
            f"Image {spec.name!r} is read from formats that order their pixels differently. Decode each "
            "dataset before you join them."
        )
    return form


def _form_in(payload: str, spec: FieldSpec, mode: str) -> Form:
    shape = spec.shape
    if spec.dtype is bytes and not shape:
        if not kernels.has_jpeg_decoder():
            _say_how_to_be_faster()
        return Form.OTHER_FILE
    is_real = isinstance(spec.dtype, np.dtype) and spec.dtype.kind in "biuf"
    if mode == "P" and is_real and len(shape) == 2:
        return Form.INTERLEAVED
    if str(spec.dtype) == "uint8" and len(shape) in (2, 3):
        may_be_planar = len(shape) == 3 and shape[0] in (1, 3, 4)
        if may_be_planar and (payload in _PLANAR_PAYLOADS or shape[2] not in (1, 2, 3, 4)):
            return Form.PLANAR_BGR if payload == "datum" else Form.PLANAR
        if len(shape) == 2 or shape[2] in (1, 2, 3, 4, None):
            return Form.INTERLEAVED
    if spec.dtype is str and not shape:
        raise ConfigError(
            f"Image {spec.name!r} is read from text. If that is a path, use "
            f"data.decode({spec.name}=Image(File({spec.source!r})))."
        )
    raise ConfigError(
        f"Image {spec.name!r} is read from {spec.field}. It takes one image file's bytes, or uint8 of "
        "shape (H, W), (H, W, C) or (C, H, W); or with mode='P', any numbers of shape (H, W). Give it a "
        "Field with that dtype and shape as its source."
    )


@functools.cache
def _say_how_to_be_faster() -> None:
    warn(
        "Shardloader was built without libjpeg-turbo, so Pillow decodes JPEG. For about twice the speed, "
        "install its headers (libjpeg-dev or libjpeg-turbo-devel) and reinstall with pip's --no-cache-dir.",
        stacklevel=2,
    )
