# Token lists for validation: padded to each batch's longest, with every record counted once.
dataset:
  files: data/tokens-{0..3}.tfrecord
  fields:
    tokens: {dtype: int32, shape: [null], pad: -1}
    weight: {dtype: float32, default: 1.0}
batch_size: 64
last_batch: pad
prefetch: 128MiB
