# A table with the columns path and label, as in cat/0.jpg,3.
dataset:
  files: data/train.csv
  decode:
    image:
      source: {column: path, root: data/train}
      ops: [{RandomResizedCrop: 224}, RandomFlip]
batch_size: 256
shuffle: true
