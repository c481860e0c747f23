# Tokenised records that are packed as they are read, mixed with token files. The weights change at a row.
batch_size: 8
shuffle: true
lanes: 4
dataset:
  mix:
    datasets:
      web:
        files: data/tokens-*.tfrecord
        fields: {tokens: {shape: [null]}}
        stream: true
        pack: {field: tokens, length: 129}
      books:
        tokens: {files: data/books-*.bin, length: 129, dtype: uint16, eos: 50256}
    weights:
      0: {web: 0.8, books: 0.2}
      9000000: {web: 0.5, books: 0.5}
