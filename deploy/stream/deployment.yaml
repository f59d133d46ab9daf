apiVersion: apps/v1
kind: Deployment
metadata:
  name: servekit-stream
spec:
  # No `replicas`: applying it would undo the autoscaler's choice.
  selector:
    matchLabels: {app.kubernetes.io/name: servekit-stream}
  template:
    metadata:
      labels: {app.kubernetes.io/name: servekit-stream}
      annotations:
        prometheus.io/scrape: "true" # both ports
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90 # for the consumer's --grace, and then the server's
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      shareProcessNamespace: true # the consumer checks the server's process
      initContainers:
        # A sidecar, so that it stops only after the consumer has finished its messages.
        - name: server
          image: servekit
          restartPolicy: Always
          command: [tini, -s, --]
          args: [servekit, serve, resnet18, --metrics-host, 0.0.0.0, --show-log]
          ports:
            - {name: server-metrics, containerPort: 8082}
          resources:
            requests: {cpu: "2", memory: 3Gi}
            limits: {cpu: "2", memory: 3Gi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: state, mountPath: /srv/servekit/.servekit}
            - {name: temp, mountPath: /tmp}
      containers:
        - name: consumer
          image: servekit
          command: [tini, -s, --]
          args:
            - servekit
            - stream
            - resnet18
            - --kafka=kafka:9092
            - --kafka-config=/etc/servekit/kafka.properties
            - --input=uploads
            - --output=verdicts
            - --group=verdicts.resnet18
            - --metrics-host=0.0.0.0
            - --metrics-port=8083
          ports:
            - {name: metrics, containerPort: 8083}
          resources:
            requests: {cpu: 200m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext: *confined
          volumeMounts:
            - {name: state, mountPath: /srv/servekit/.servekit}
            - {name: temp, mountPath: /tmp}
            - {name: kafka, mountPath: /etc/servekit, readOnly: true}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: temp, emptyDir: {}}
        - name: kafka
          secret: {secretName: servekit-kafka}
