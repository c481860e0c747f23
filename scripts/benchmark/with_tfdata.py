"""tf.data as its performance guide advises: batch before parsing, parallel map, prefetch, autotuning.

Which way of reading is quickest depends on the machine, so each is a variant and the best one counts.
"""

import os
import subprocess
import sys
from typing import Any

import tensorflow as tf

from benchmark.timing import FLOATS, INTEGERS, PHOTO_BATCH_SIZE, PHOTO_SIDE, SHUFFLE_BUFFER, Job, report

_SERVICE = """
import os, sys, tensorflow as tf
service = tf.data.experimental.service
dispatcher = service.DispatchServer()
worker = service.WorkerServer(service.WorkerConfig(dispatcher.target.split("://")[1]))
print(dispatcher.target, flush=True)
sys.stdin.read()
os._exit(0)
"""


def parse_pixels(serialised: Any) -> Any:
    features = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
    parsed = tf.io.parse_example(serialised, features)
    return tf.reshape(tf.io.decode_raw(parsed["image"], tf.uint8), [-1, 32, 32, 3]), parsed["label"]


def parse_tokens(serialised: Any) -> Any:
    padded = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)
    return (tf.io.parse_example(serialised, {"tokens": padded})["tokens"],)


def parse_table(serialised: Any) -> Any:
    features = {
        "integers": tf.io.FixedLenFeature([len(INTEGERS)], tf.int64),
        "floats": tf.io.FixedLenFeature([len(FLOATS)], tf.float32),
    }
    parsed = tf.io.parse_example(serialised, features)
    return parsed["integers"], parsed["floats"]


def parse_photo(serialised: Any) -> Any:
    """Decodes just the crop, as TensorFlow's own ResNet does. It doesn't antialias."""
    features = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
    parsed = tf.io.parse_single_example(serialised, features)
    corner, size, _ = tf.image.sample_distorted_bounding_box(
        tf.io.extract_jpeg_shape(parsed["image"]),
        tf.zeros([1, 0, 4]),
        min_object_covered=0.0,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1.0),
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    image = tf.io.decode_and_crop_jpeg(parsed["image"], tf.concat([corner[:2], size[:2]], 0), channels=3)
    image = tf.cast(tf.image.resize(image, [PHOTO_SIDE, PHOTO_SIDE]), tf.uint8)
    return tf.image.random_flip_left_right(image), parsed["label"]


def distributed(batches: Any, compression: str | None) -> tuple[Any, "subprocess.Popen[bytes]"]:
    """Through tf.data service, whose one worker uses all the cores, in a process of its own."""
    service = tf.data.experimental.service
    server = subprocess.Popen([sys.executable, "-c", _SERVICE], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert server.stdout is not None
    target = server.stdout.readline().decode().strip()
    return batches.apply(
        service.distribute(service.ShardingPolicy.OFF, target, compression=compression)
    ), server


def main() -> None:
    job = Job.from_command_line()
    paths = job.files("tfrecord")
    files = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths))
    if job.variant == "parallel interleave":
        records = files.interleave(
            tf.data.TFRecordDataset, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False
        )
    else:
        records = tf.data.TFRecordDataset(files)
    if job.workload == "photos":
        photos = records.shuffle(SHUFFLE_BUFFER // 10).repeat().map(parse_photo, tf.data.AUTOTUNE)
        report(job, photos.batch(PHOTO_BATCH_SIZE).prefetch(tf.data.AUTOTUNE).as_numpy_iterator())
        os._exit(0)
    parse = {"pixels": parse_pixels, "tokens": parse_tokens, "table": parse_table}[job.workload]
    batches = records.shuffle(SHUFFLE_BUFFER).batch(job.batch_size).repeat()
    batches = batches.map(parse, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    if job.variant.startswith("service"):
        batches, _server = distributed(batches, "AUTO" if "compressed" in job.variant else None)
        batches = batches.prefetch(tf.data.AUTOTUNE)
    report(job, (batch[0] for batch in batches.as_numpy_iterator()))
    os._exit(0)  # its teardown sleeps


if __name__ == "__main__":
    main()
