{{/* These take a list of the root and "worker" or "router". */}}
{{- define "bulkhead.labels" -}}
app.kubernetes.io/name: bulkhead
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "bulkhead.podMetadata" -}}
labels: {{- include "bulkhead.labels" . | nindent 2 }}
annotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "9090"
  # Or a worker's emptyDir would keep its node from ever being scaled down.
  cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
{{- end }}

{{- define "bulkhead.placement" -}}
{{- $own := get (first .).Values (last .) -}}
serviceAccountName: {{ (first .).Release.Name }}-{{ last . }}
enableServiceLinks: false
imagePullSecrets: {{ toJson (first .).Values.image.pullSecrets }}
nodeSelector: {{ toJson $own.nodeSelector }}
tolerations: {{ toJson $own.tolerations }}
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {{- include "bulkhead.labels" . | nindent 14 }}
{{- end }}

{{/* Kubernetes would expand $(NAME) in an argument. */}}
{{- define "bulkhead.arg" -}}
{{ . | replace "$" "$$" | toJson }}
{{- end }}

{{- define "bulkhead.sharedArgs" -}}
- --service={{ .Release.Name }}-workers
- --peer-key=/run/bulkhead-peer/key
- --keys=/run/bulkhead-keys
- --monitor=:9090
- --lease={{ .Values.lease }}
- {{ include "bulkhead.arg" (print "--domain=" .Values.domain) }}
{{- end }}

{{- define "bulkhead.container" -}}
image: {{ print .Values.image.repository ":" .Values.image.tag | toJson }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
readinessProbe:
  httpGet: {path: /readyz, port: 9090}
  periodSeconds: 2
  timeoutSeconds: 5
{{- end }}

{{- define "bulkhead.sharedMounts" -}}
- {name: peer, mountPath: /run/bulkhead-peer, readOnly: true}
- {name: keys, mountPath: /run/bulkhead-keys, readOnly: true}
{{- end }}

{{- define "bulkhead.sharedVolumes" -}}
- name: peer
  secret: {secretName: {{ .Release.Name }}-peer}
- name: keys
  projected:
    sources:
      {{- if .Values.keys.default }}
      - secret: {name: {{ .Release.Name }}-default-key, items: [{key: file, path: default.json}]}
      {{- end }}
      {{- with .Values.keys.secret }}
      - secret: {name: {{ toJson . }}}
      {{- end }}
{{- end }}

{{/* This takes the root, a Secret's name and an entry. It gives what the cluster has there, or else 64 random hexadecimal digits. */}}
{{- define "bulkhead.kept" -}}
{{- $found := lookup "v1" "Secret" (first .).Release.Namespace (index . 1) -}}
{{- if $found }}{{ get $found.data (last .) | b64dec }}{{ else }}{{ randBytes 32 | sha256sum }}{{ end -}}
{{- end }}
