# kubectl apply -k deploy/batch
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - job.yaml
images:
  - name: servekit
    newName: servekit # where you pushed it
    newTag: latest
