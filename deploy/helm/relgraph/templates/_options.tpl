{{/* The options of `relgraph serve`, by name. */}}
{{- define "relgraph.options" -}}
{{- $access := .Values.access -}}
{{- if not (or (eq (toString $access.insecure) "true") (and $access.tlsSecret (or $access.tokenSecret $access.clientCertificates))) }}
{{- fail "set access.tlsSecret with access.tokenSecret or access.clientCertificates; or access.insecure, if a firewall or a service mesh restricts access" }}
{{- end }}
{{- if and $access.clientCertificates (not $access.tlsSecret) }}
{{- fail "access.clientCertificates needs access.tlsSecret" }}
{{- end -}}
store: {{ printf "/stores/%v" .Values.store.path | quote }}
state-dir: /state
host: 0.0.0.0
metrics-host: 0.0.0.0
device: {{ ternary "cuda" "cpu" .Values.gpu.enabled }}
grace-seconds: {{ .Values.graceSeconds }}
{{- if $access.tlsSecret }}
tls-cert: /secrets/tls/tls.crt
tls-key: /secrets/tls/tls.key
{{- end }}
{{- if $access.clientCertificates }}
tls-client-ca: /secrets/tls/ca.crt
{{- end }}
{{- if $access.tokenSecret }}
token-file: /secrets/token/token
{{- end }}
{{- if $access.adminTokenSecret }}
admin-token-file: /secrets/admin-token/token
{{- end }}
{{- if eq (toString $access.insecure) "true" }}
insecure: true
{{- end }}
{{- end }}

{{- define "relgraph.env" -}}
{{- range $name, $value := merge (include "relgraph.options" . | fromYaml) .Values.options }}
- name: RELGRAPH_{{ $name | upper | replace "-" "_" }}
  {{- /* Helm would write a large number as 1e+06. */}}
  value: {{ toJson $value | trimAll "\"" | quote }}
{{- end }}
# torch would otherwise start a thread for every core of the node.
- name: OMP_NUM_THREADS
  valueFrom:
    resourceFieldRef: {resource: requests.cpu}
{{- end }}
