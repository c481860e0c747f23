# Two corpora of token lists, mixed three to one and packed into rows of 2,048.
dataset:
  mix:
    datasets:
      - {files: data/web-*.tfrecord, fields: &tokens {tokens: {dtype: int32, max_length: 2048, truncate: true}}}
      - {files: data/code-*.parquet, fields: *tokens}
    weights: [3, 1]
batching:
  Packed: {field: tokens, length: 2048}
batch_size: 8
shuffle: true
last_batch: roll_over
