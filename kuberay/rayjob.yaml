# One run on a cluster of its own. docs/cluster.md lists the Secrets that it needs.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: branchwise-banking77
spec:
  # Each retry is a new cluster. By its name, the run goes on from its last save in the storage.
  entrypoint: >-
    branchwise run /opt/branchwise/pipelines/recipes/banking77-4b.yaml
    data_root=s3://REPLACE_BUCKET/data train.workers=4 --name banking77-4b-1
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  activeDeadlineSeconds: 86400
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"}
      template:
        spec:
          serviceAccountName: branchwise-training
          containers:
            - name: ray-head
              image: &image REPLACE_REGISTRY/branchwise:0.1.0
              envFrom: &secrets
                - secretRef: {name: branchwise-trainer}
              resources:
                limits: {cpu: 4, memory: 16Gi}
                requests: {cpu: 4, memory: 16Gi, ephemeral-storage: 50Gi}
              readinessProbe: &head_probe
                httpGet: {path: /api/gcs_healthz, port: 8265}
                timeoutSeconds: 5
              livenessProbe:
                <<: *head_probe
                initialDelaySeconds: 60
                failureThreshold: 12
    workerGroupSpecs:
      - groupName: training
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          metadata:
            # Only a note. To pick cards, add a nodeSelector.
            annotations: {branchwise/smallest-card: L40S}
          spec:
            serviceAccountName: branchwise-training
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
                resources:
                  limits: {cpu: 32, memory: 256Gi, nvidia.com/gpu: 4}
                  # Backbones, data sets and saves on their way to the storage are on the container's own disk.
                  requests: {cpu: 32, memory: 256Gi, nvidia.com/gpu: 4, ephemeral-storage: 200Gi}
                readinessProbe: &worker_probe
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  timeoutSeconds: 5
                livenessProbe:
                  <<: *worker_probe
                  initialDelaySeconds: 60
                  failureThreshold: 12
