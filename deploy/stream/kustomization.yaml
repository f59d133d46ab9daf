# Needs KEDA. Set your brokers, topics and model in both files, and then:
# kubectl create secret generic servekit-kafka --from-file=kafka.properties
# kubectl apply -k deploy/stream
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - scaling.yaml
images:
  - name: servekit
    newName: servekit # the name under which you pushed the image
    newTag: latest
