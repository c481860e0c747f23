# A table with a line such as {"path": "cat/0.jpg", "label": 3} for each photo.
dataset:
  files: data/train.jsonl
  decode:
    image:
      source: {column: path, root: data/train}
      ops: [{RandomResizedCrop: 224}, RandomFlip]
batch_size: 256
shuffle: true
