# The endpoint. docs/cluster.md lists the Secrets that it needs.
# Change versions through the alias. An edit to rayClusterConfig starts a second cluster, with its own GPUs.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: branchwise
spec:
  # branchwise serve models:/tickets@champion --host 0.0.0.0 --keys /etc/branchwise/keys --gpus 1 --max-replicas 4 --spread-ingresses --min-ingresses 2 --print-config
  serveConfigV2: |
    proxy_location: Disabled
    logging_config:
      enable_access_log: false
    applications:
    - name: branchwise
      route_prefix: /
      import_path: branchwise_serve.app:application
      args:
        models:
        - models:/tickets@champion
        host: 0.0.0.0
        port: 8000
        keys_file: /etc/branchwise/keys
        max_replicas: 4
        gpus: 1.0
        min_ingresses: 2
        spread_ingresses: true
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    # With its state in Redis, a lost head comes back to replicas that are still warm.
    gcsFaultToleranceOptions:
      redisAddress: REPLACE_REDIS:6379
      redisPassword:
        valueFrom:
          secretKeyRef: {name: branchwise-redis, key: password}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head
              image: &image REPLACE_REGISTRY/branchwise:0.1.0
              envFrom: &secrets
                - secretRef: {name: branchwise-reader}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              volumeMounts:
                - {name: keys, mountPath: /etc/branchwise, readOnly: true}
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
          volumes:
            - name: keys
              secret: {secretName: branchwise-keys}
    workerGroupSpecs:
      - groupName: serving
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata:
            # Only a note. To pick cards, add a nodeSelector.
            annotations: {branchwise/smallest-card: L40S}
          spec:
            # Longer than a replica's 5 minutes to drain.
            terminationGracePeriodSeconds: 330
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  limits: {cpu: 8, memory: 64Gi, nvidia.com/gpu: 1}
                  # Backbones and versions are downloaded to the container's own disk.
                  requests: {cpu: 8, memory: 64Gi, nvidia.com/gpu: 1, ephemeral-storage: 100Gi}
                # A pod with no ingress stays unready, and gets no calls. Its last ingress fails this for
                # 15 seconds before it closes the port.
                readinessProbe:
                  httpGet: {path: /-/healthz, port: 8000}
                  timeoutSeconds: 5
                  periodSeconds: 2
                  failureThreshold: 1
                livenessProbe:
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  timeoutSeconds: 5
                  initialDelaySeconds: 60
                  failureThreshold: 12
