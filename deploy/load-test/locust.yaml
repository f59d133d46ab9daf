apiVersion: v1
kind: Service
metadata:
  name: locust-master
spec:
  selector: {app.kubernetes.io/name: locust-master}
  ports:
    - {name: workers, port: 5557}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: locust-master
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 900
  template:
    metadata:
      labels: {app.kubernetes.io/name: locust-master}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false # Locust would read LOCUST_MASTER_PORT as an option
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: locust
          image: servekit
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          args:
            - locust
            - --locustfile=locustfile.py
            - --master
            - --headless
            - --expect-workers=4 # the other Job's parallelism
            - --host=http://servekit
            - --management-url=none
            - --models=resnet18
            - --users=64
            - --spawn-rate=64
            - --run-time=120s
            - --only-summary
          env:
            - name: SERVEKIT_TOKEN
              valueFrom:
                secretKeyRef: {name: servekit-token, key: token}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: locust-workers
spec:
  parallelism: 4
  backoffLimit: 0
  activeDeadlineSeconds: 900
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: locust
          image: servekit
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          args: [locust, --locustfile=locustfile.py, --worker, --master-host=locust-master]
          env:
            - name: SERVEKIT_TOKEN
              valueFrom:
                secretKeyRef: {name: servekit-token, key: token}
          resources:
            requests: {cpu: "1", memory: 512Mi}
