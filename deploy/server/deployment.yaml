apiVersion: apps/v1
kind: Deployment
metadata:
  name: servekit
spec:
  # No `replicas`: applying it would undo the autoscaler's choice.
  selector:
    matchLabels: {app.kubernetes.io/name: servekit}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: servekit}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8082"
        prometheus.io/path: /metrics
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 660 # for preStop, a long OCR request and --grace
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: servekit}
      containers:
        # TorchServe stays on the pod's loopback, so the proxy is the only way to it.
        - name: server
          image: servekit
          args: [servekit, serve, --metrics-host, 0.0.0.0, --grace, "30", --show-log]
          ports:
            - {name: metrics, containerPort: 8082}
          resources:
            # The limit decides how many workers `workers: auto` starts.
            requests: {cpu: "2", memory: 6Gi}
            limits: {cpu: "2", memory: 6Gi}
          # The kubelet can't reach the pod's loopback, so the probes go through the proxy's port.
          startupProbe:
            httpGet: {path: /v2/health/started, port: 8000}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /v2/health/serving, port: 8000}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /v2/health/live, port: 8000}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6 # long enough for the proxy to restart
          lifecycle:
            preStop: # wait for the proxy to close port 8000: it may still be receiving an upload
              exec:
                command:
                  - sh
                  - -c
                  - while grep -Eq ':1F40 [0-9A-F:]+ 0[1A]' /proc/net/tcp; do sleep 1; done
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: state, mountPath: /srv/servekit/.servekit}
            - {name: server-temp, mountPath: /tmp}
        - name: proxy
          image: nginx:1.28-alpine
          command: [sh, /etc/servekit/start-proxy.sh]
          env:
            - name: SERVEKIT_TOKEN
              valueFrom:
                secretKeyRef: {name: servekit-token, key: token}
            - name: SERVEKIT_OTHER_TOKEN # a second valid token, for rotation
              valueFrom:
                secretKeyRef: {name: servekit-token, key: other, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 256Mi}
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 5
          lifecycle:
            # The Service needs some seconds to stop sending. The image's stop signal is then
            # QUIT, on which nginx finishes its open requests.
            preStop:
              exec:
                command: [sleep, "8"]
          securityContext: *confined
          volumeMounts:
            - {name: proxy-config, mountPath: /etc/servekit}
            - {name: proxy-temp, mountPath: /tmp}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: server-temp, emptyDir: {}}
        - {name: proxy-temp, emptyDir: {}}
        - name: proxy-config
          configMap: {name: servekit-proxy}
