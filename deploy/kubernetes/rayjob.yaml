# One run on KubeRay 1.6 or later. docs/running.md has the steps, and the secret to create first.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollouts
spec:
  entrypoint: rollout-service run /etc/rollouts/config.yaml
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  backoffLimit: 0  # a run that raised would raise again. To resume: kubectl delete rayjob rollouts, then apply it.
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # KubeRay makes Ray's token, and gives it to every pod
    headGroupSpec:
      # The service, the assembler and the queue run here, and no engine does.
      rayStartParams: {num-gpus: "0", metrics-export-port: "8081"}
      template:
        metadata:
          labels: {app.kubernetes.io/name: rollouts, app.kubernetes.io/component: service}
        spec:
          securityContext: &unprivileged {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          containers:
            - name: ray-head
              image: &image rollout-service:gpu  # built from docker/gpu.Dockerfile, in your registry
              env: &environment
                - {name: HF_HOME, value: /mnt/rollouts/huggingface}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              envFrom: &secrets
                - secretRef: {name: rollouts}  # ROLLOUT_SERVICE_TOKEN, and HF_TOKEN if the model needs one
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: metrics, containerPort: 8081}
                - {name: rollouts, containerPort: 8080}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              # Probes ask Ray, never /health: that is 503 while a model loads, and the job is submitted only
              # once the pods are ready.
              startupProbe: &starting
                exec: &raylet_answers
                  command: [wget, -q, -T, "5", -O, /dev/null, "http://127.0.0.1:52365/api/local_raylet_healthz"]
                timeoutSeconds: 6
                periodSeconds: 5
                failureThreshold: 120
              readinessProbe: &alive
                exec: *raylet_answers
                timeoutSeconds: 6
                periodSeconds: 10
                failureThreshold: 30  # five minutes, since loading a model can starve the node
              livenessProbe: *alive
              volumeMounts: &mounts
                - {name: rollouts, mountPath: /mnt/rollouts}
                - {name: config, mountPath: /etc/rollouts, readOnly: true}
          volumes: &volumes
            - name: rollouts
              persistentVolumeClaim: {claimName: rollouts}
            - name: config
              configMap: {name: rollouts}  # config.yaml, and any reward files beside it
    workerGroupSpecs:
      - groupName: engines
        replicas: 4
        minReplicas: 4
        maxReplicas: 16
        rayStartParams: {}
        template:
          metadata:
            labels: {app.kubernetes.io/name: rollouts, app.kubernetes.io/component: engine}
          spec:
            securityContext: *unprivileged
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                env: *environment
                envFrom: *secrets
                resources:
                  requests: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "2"}
                  limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "2"}
                startupProbe: *starting
                readinessProbe: *alive
                livenessProbe: *alive
                volumeMounts: *mounts
            volumes: *volumes
