apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: servekit-stream
spec:
  scaleTargetRef: {name: servekit-stream}
  minReplicaCount: 1
  maxReplicaCount: 10 # KEDA starts no more pods than the topic has partitions
  triggers:
    # For SASL or TLS, add an `authenticationRef`. KEDA does not read kafka.properties.
    - type: kafka
      metadata:
        bootstrapServers: kafka:9092
        topic: uploads
        consumerGroup: verdicts.resnet18
        offsetResetPolicy: earliest
        # For each pod. Offsets are committed every second, so even a pod that keeps up lags by a
        # second or two of its messages.
        lagThreshold: "1000"
