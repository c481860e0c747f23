"""Codecs, which decode a field's stored value into an array. base.py says what each does."""

from workers.codecs.audio.audio import Audio
from workers.codecs.audio.codec import AudioCodec
from workers.codecs.base import Codec
from workers.codecs.images.boxes import Boxes, BoxesCodec
from workers.codecs.images.codec import ImageCodec
from workers.codecs.images.image import Image
from workers.codecs.video.codec import VideoCodec
from workers.codecs.video.video import Video

# Each class that users put among a dataset's fields, with the codec that does its work. A config's field is
# the first that it has a key of, and others have some of an Image's keys too.
CODECS: dict[type, type[Codec]] = {Audio: AudioCodec, Video: VideoCodec, Boxes: BoxesCodec, Image: ImageCodec}


def codec_for(declaration: object) -> type[Codec]:
    return next(codec for kind, codec in CODECS.items() if isinstance(declaration, kind))
