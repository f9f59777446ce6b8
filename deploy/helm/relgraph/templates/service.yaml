# Headless, so that DNS returns every ready replica. A cluster IP would pin each client to one of them.
apiVersion: v1
kind: Service
metadata:
  {{- include "relgraph.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "relgraph.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: {{ empty .Values.access.tlsSecret | ternary "grpc" "tls" | quote -}} }
    - {name: metrics, port: 9464, targetPort: metrics}
