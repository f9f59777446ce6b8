apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "relgraph.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "relgraph.selector" . | nindent 6 }}
