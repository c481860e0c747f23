# A subfolder of images for each class:  loader preview configs/photos.yaml
dataset:
  files: data/train  # relative to this file
  fields:
    image:
      ops:
        - RandomResizedCrop: 224
        - RandomFlip
        - Normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
      layout: CHW
      dtype: float16
    label:
batch_size: 256
shuffle: true
last_batch: roll_over
cache: 8GiB
