# Raw 32x32 pixels and a label in tf.Examples:  loader run configs/images.yaml --trainers 2
dataset:
  files: data/images-*.tfrecord  # relative to this file
  fields:
    image: {dtype: uint8, shape: [32, 32, 3]}
    label: {source: class, dtype: int32}
batch_size: 256
shuffle: true
last_batch: roll_over
