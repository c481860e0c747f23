"""tf.data as its performance guide advises: batch before parsing, parallel map, prefetch, autotuning.

Which way of reading is quickest depends on the machine, so each is a variant and the best one counts.
"""

import glob
import os
from typing import Any

import tensorflow as tf

from benchmark.timing import BATCH_SIZE, Job, report

SHUFFLE_BUFFER = 10_000


def parse_pixels(serialised: Any) -> Any:
    features = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
    parsed = tf.io.parse_example(serialised, features)
    return tf.reshape(tf.io.decode_raw(parsed["image"], tf.uint8), [-1, 32, 32, 3]), parsed["label"]


def parse_tokens(serialised: Any) -> Any:
    padded = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)
    return (tf.io.parse_example(serialised, {"tokens": padded})["tokens"],)


def main() -> None:
    job = Job.from_command_line()
    paths = sorted(glob.glob(f"{job.folder}/*"))
    files = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths))
    if job.variant == "parallel interleave":
        records = files.interleave(
            tf.data.TFRecordDataset, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False
        )
    elif job.variant == "interleave":
        records = files.interleave(tf.data.TFRecordDataset, block_length=16)
    else:
        records = tf.data.TFRecordDataset(files)
    parse = parse_pixels if job.workload == "pixels" else parse_tokens
    batches = records.shuffle(SHUFFLE_BUFFER).batch(BATCH_SIZE).repeat()
    batches = batches.map(parse, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    report(job, (batch[0] for batch in batches.as_numpy_iterator()))
    os._exit(0)  # its teardown sleeps


if __name__ == "__main__":
    main()
