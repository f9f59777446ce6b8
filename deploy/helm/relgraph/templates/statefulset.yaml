{{- $access := .Values.access }}
{{- $secrets := dict "tls" $access.tlsSecret "token" $access.tokenSecret "admin-token" $access.adminTokenSecret }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.enabled }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
{{- end }}
{{- $probeSeconds := 5 -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "relgraph.metadata" . | nindent 2 }}
spec:
  serviceName: {{ include "relgraph.name" . }}
  # Longer than DNS caching, so that clients resolve a restarted replica before the next one stops.
  minReadySeconds: 30
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "relgraph.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "relgraph.labels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      # A service called relgraph would set RELGRAPH_PORT=tcp://..., which the server reads as its own option.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The drift state is saved after the last response.
      terminationGracePeriodSeconds: {{ add .Values.graceSeconds 10 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "relgraph.selector" . | nindent 14 }}
      containers:
        - name: relgraph
          image: "{{ required "set image.repository" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve]
          env:
            {{- include "relgraph.env" . | trim | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          # Kubernetes' gRPC probes do not support TLS.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: {{ $probeSeconds }}
            timeoutSeconds: {{ $probeSeconds }}
            failureThreshold: {{ divf .Values.store.startupSeconds $probeSeconds | ceil | int }}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: {{ $probeSeconds }}
            timeoutSeconds: {{ $probeSeconds }}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: {{ $probeSeconds }}
            timeoutSeconds: {{ $probeSeconds }}
            failureThreshold: 6
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: stores, mountPath: /stores, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - name: stores
          {{- with .Values.store.volume }}
          {{- toYaml . | nindent 10 }}
          {{- else }}
          persistentVolumeClaim:
            claimName: {{ required "set store.claimName or store.volume" .Values.store.claimName | quote }}
            readOnly: true
          {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $name }}
          secret: {secretName: {{ quote $secret }}, defaultMode: 0440}
        {{- end }}
        {{- end }}
  {{- if not .Values.state.persistent }}
        - {name: state, emptyDir: {}}
  {{- else }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.state.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.state.size }}
  {{- end }}
