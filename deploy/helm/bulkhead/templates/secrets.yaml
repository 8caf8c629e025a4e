{{- $name := .Release.Name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-peer
stringData:
  key: {{ include "bulkhead.kept" (list . (print $name "-peer") "key") | quote }}
{{- if not .Values.remote.keySecret }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-remote
  annotations:
    helm.sh/resource-policy: keep
# Nothing in the bucket can be read without it. So a tool that renders the chart with no
# cluster to look in, and makes another, fails and does not replace it.
immutable: true
data:
  key: {{ include "bulkhead.kept" (list . (print $name "-remote") "key") | b64enc }}
{{- end }}
{{- with .Values.keys.default }}
{{- $random := include "bulkhead.kept" (list $ (print $name "-default-key") "random") }}
{{- $key := printf "e2b_%s%x" $random "default" }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-default-key
stringData:
  random: {{ quote $random }}
  key: {{ $key }}
  file: {{ dict "version" 1 "name" "default" "id" (sha256sum $random | trunc 26) "quota" . "sha256" (sha256sum $key) | toJson | quote }}
{{- end }}
