# A service on one machine, in the foreground:  loader serve configs/service-local.yaml
# Trainers there use loader.connect("images", "train"), or Loader(..., service="images").
name: images
workers: 2
loaders:
  train:
    dataset: &images
      files: data/images-*.tfrecord  # relative to this file
      fields:
        image: {dtype: uint8, shape: [32, 32, 3]}
        label: {source: class, dtype: int32}
    batch_size: 256
    shuffle: true
    last_batch: roll_over
  validation:
    dataset:
      <<: *images
      files: data/validation-*.tfrecord
    batch_size: 512
