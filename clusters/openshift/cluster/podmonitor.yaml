apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: sol-01
spec:
  selector:
    matchLabels: {ray.io/cluster: sol-01, ray.io/node-type: head}
  podMetricsEndpoints:
    - port: acc-metrics
      interval: 30s
