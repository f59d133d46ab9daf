apiVersion: v1
kind: Service
metadata:
  name: servekit
spec:
  selector: {app.kubernetes.io/name: servekit}
  ports:
    - {name: http, port: 80, targetPort: http}
