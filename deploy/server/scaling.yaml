apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: servekit
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: servekit}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: ContainerResource
      containerResource:
        name: cpu
        container: server
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: servekit
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: servekit}
