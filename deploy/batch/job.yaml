apiVersion: batch/v1
kind: Job
metadata:
  name: servekit-batch
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 5 # a new pod resumes from its shard's file
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: batch
          image: servekit
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          args:
            - servekit
            - batch
            - resnet18
            - /data/images
            - --shard=$(SHARD)/4 # 4 must equal `completions`
            - --out=/data/results/part-$(SHARD).jsonl
          env:
            - name: SHARD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 4Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: servekit-data} # your claim; it must be ReadWriteMany
