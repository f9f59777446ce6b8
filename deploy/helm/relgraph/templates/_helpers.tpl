{{/* Short enough for the suffixes that a StatefulSet adds to it. */}}
{{- define "relgraph.name" -}}
{{ ternary .Release.Name (printf "%s-relgraph" .Release.Name) (contains "relgraph" .Release.Name) | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "relgraph.selector" -}}
app.kubernetes.io/name: relgraph
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "relgraph.labels" -}}
{{ include "relgraph.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "relgraph.metadata" -}}
name: {{ include "relgraph.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "relgraph.labels" . | nindent 2 }}
{{- end }}
