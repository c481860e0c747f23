"""Writes tf.Examples to TFRecord files, for the demo and the benchmark."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from workers.decoders.descriptors import message_class
from workers.formats.tfrecord import masked_crc


def write_examples(path: Path, examples: Iterable[Mapping[str, bytes | list[int]]]) -> None:
    with open(path, "wb") as file:
        for features in examples:
            example = message_class("Example")()
            for name, value in features.items():
                if isinstance(value, bytes):
                    example.features.feature[name].bytes_list.value.append(value)
                else:
                    example.features.feature[name].int64_list.value.extend(value)
            payload = example.SerializeToString(deterministic=True)
            length = len(payload).to_bytes(8, "little")
            file.write(length + masked_crc(length) + payload + masked_crc(payload))
