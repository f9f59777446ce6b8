{{- if .Values.monitoring.enabled }}
{{- /* The operator names the job after the service. With that and the namespace, releases can share a Prometheus. */}}
{{- $scope := dict "job" (include "relgraph.name" .) "namespace" .Release.Namespace }}
{{- $selector := printf "job=%q, namespace=%q" $scope.job $scope.namespace }}
{{- $spec := .Files.Get "files/alerts.yaml" | replace `job="relgraph"` $selector | fromYaml }}
{{- $records := dict }}
{{- range (first $spec.groups).rules }}
{{- $_ := set . "labels" (merge (dict) $scope .labels) }}
{{- if .record }}{{ $_ := set $records .record . }}{{ end }}
{{- end }}
{{- range $name, $value := .Values.monitoring.limits }}
{{- $rule := get $records (print "relgraph:limit:" $name) | required (print "monitoring.limits has no " $name) }}
{{- $_ := set $rule "expr" (toString $value) }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "relgraph.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end }}
