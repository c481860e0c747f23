# NOT RUN on Kubernetes. It follows KubeRay 1.6's reference; the tests only load the service's config in it.
#
# Build an image with Ray and shardloader, and name it and your data's volume claim below. Then:
#   kubectl apply -f configs/kuberay.yaml
#   head=$(kubectl get pod -o name -l ray.io/cluster=shardloader,ray.io/node-type=head)
#   kubectl exec "$head" -- loader serve /config/service.yaml --address auto --wait 300
# Trainers run in this cluster too, as under Ray Train, and use loader.connect("tokens", "train").
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardloader
data:
  service.yaml: |
    name: tokens
    workers:
      count: 16
      cpus: 1
      labels: {role: data}
    loaders:
      train:
        dataset:
          files: /data/tokens-*.tfrecord
          fields:
            tokens: {dtype: int32, shape: [null]}
        batch_size: 64
        shuffle: true
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: shardloader
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
    template:
      spec:
        containers:
          - name: head
            image: &image your-image-with-shardloader
            resources:
              limits: {cpu: 2, memory: 8Gi}
            volumeMounts:
              - {name: config, mountPath: /config}
              - &data-mount {name: data, mountPath: /data, readOnly: true}
        volumes:
          - name: config
            configMap: {name: shardloader}
          - &data-volume
            name: data
            persistentVolumeClaim: {claimName: your-data, readOnly: true}
  workerGroupSpecs:
    - groupName: data
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      labels: {role: data}
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: data
              image: *image
              resources:
                limits: {cpu: 8, memory: 16Gi}
              volumeMounts: [*data-mount]
          volumes: [*data-volume]
    - groupName: trainers
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: trainer
              image: *image
              resources:
                limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}
              volumeMounts: [*data-mount]
          volumes: [*data-volume]
