# A service on a cluster's CPU nodes, which joined with:  ray start --address=HEAD:6379 --labels=role=data
# From any node:  loader serve configs/service-cluster.yaml --address HEAD:6379
# Trainers set RAY_ADDRESS=HEAD:6379, and use loader.connect("tokens", "train").
name: tokens
workers:
  count: 2
  cpus: 1
  labels: {role: data}
loaders:
  train:
    dataset:
      files: data/tokens-{0..3}.tfrecord  # must lie under the same path on every worker's node
      fields:
        tokens: {dtype: int32, shape: [null], pad: -1}
    batch_size: 64
    shuffle: true
    prefetch: 512MiB
