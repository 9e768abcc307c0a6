apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: keel
spec:
  maxUnavailable: 1
  # While NATS is down no worker is ready, and that must not block a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: keel}
