apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: rollouts
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: rollouts, app.kubernetes.io/component: service}
  podMetricsEndpoints:
    - {port: rollouts, path: /metrics, interval: 15s}
