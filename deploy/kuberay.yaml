# A service on KubeRay that sizes itself, and a training job outside that cluster.
# NOT RUN on Kubernetes. It follows KubeRay 1.6's reference, and the tests only load the service's config in it.
#
# Name your images and your data's volume claim below. Then make the secrets, and apply it:
#   openssl req -x509 -newkey rsa:3072 -nodes -days 365 -subj /CN=shardloader \
#     -addext subjectAltName=DNS:shardloader -keyout tls.key -out tls.crt
#   kubectl create secret tls shardloader-tls --cert tls.crt --key tls.key
#   kubectl create secret generic shardloader-token --from-literal token="$(openssl rand -hex 32)"
#   kubectl apply -f deploy/kuberay.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardloader
data:
  service.yaml: |
    name: tokens
    listen: 0.0.0.0:8815
    tls_certificate: /tls/tls.crt
    tls_key: /tls/tls.key
    workers:
      min: 2
      max: 64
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
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
    template:
      spec:
        containers:
          - name: head
            image: &image your-image-with-shardloader
            env:
              - name: SHARDLOADER_SERVICE_TOKEN
                valueFrom:
                  secretKeyRef: {name: shardloader-token, key: token}
            # Each new head starts the service again, and the trainers go on where they were.
            lifecycle:
              postStart:
                exec:
                  command:
                    - sh
                    - -c
                    - >-
                      (until loader serve /config/service.yaml --address auto --wait 600; do sleep 5; done)
                      >/tmp/serve.log 2>&1 &
            resources:
              limits: {cpu: 2, memory: 8Gi}
            volumeMounts:
              - {name: config, mountPath: /config}
              - {name: tls, mountPath: /tls, readOnly: true}
              - &data-mount {name: data, mountPath: /data, readOnly: true}
        volumes:
          - name: config
            configMap: {name: shardloader}
          - name: tls
            secret: {secretName: shardloader-tls}
          - &data-volume
            name: data
            persistentVolumeClaim: {claimName: your-data, readOnly: true}
  workerGroupSpecs:
    - groupName: data
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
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
---
# A lasting name for the head. Trainers learn the other pods' addresses from it.
apiVersion: v1
kind: Service
metadata:
  name: shardloader
spec:
  selector:
    ray.io/cluster: shardloader
    ray.io/node-type: head
  ports:
    - port: 8815
---
# The trainers need neither Ray nor the data. Their script calls loader.connect(URL, "train", timeout=1800).
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: train
          image: your-training-image
          command: [torchrun, --standalone, --nproc-per-node=8, train.py, "grpc+tls://shardloader:8815/tokens"]
          env:
            - name: SHARDLOADER_SERVICE_TOKEN
              valueFrom:
                secretKeyRef: {name: shardloader-token, key: token}
            # This replaces the system's certificates. To keep those, give connect tls_ca= instead.
            - {name: SSL_CERT_FILE, value: /tls/tls.crt}
          resources:
            limits: {cpu: 16, memory: 64Gi, nvidia.com/gpu: 8}
          volumeMounts:
            - {name: certificate, mountPath: /tls, readOnly: true}
      volumes:
        - name: certificate
          secret:
            secretName: shardloader-tls
            items: [{key: tls.crt, path: tls.crt}]
