"""Codecs, which decode a field's stored value into an array. base.py says what each does."""

from workers.codecs.base import Codec
from workers.codecs.images.codec import ImageCodec
from workers.codecs.images.image import Image

# Each class that users put among a dataset's fields, with the codec that does its work.
CODECS: dict[type, type[Codec]] = {Image: ImageCodec}


def codec_for(declaration: object) -> type[Codec]:
    return next(codec for kind, codec in CODECS.items() if isinstance(declaration, kind))
