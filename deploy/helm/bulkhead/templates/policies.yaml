{{- range $role := list "worker" "router" }}
{{- $self := list $ $role }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "bulkhead.labels" $self | nindent 6 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
spec:
  podSelector:
    matchLabels: {{- include "bulkhead.labels" $self | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9090}]
      from: {{ toJson $.Values.networkPolicy.monitors }}
    {{- if eq $role "worker" }}
    - ports: [{port: 7070}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: bulkhead, app.kubernetes.io/instance: {{ quote $.Release.Name }}}
    {{- else }}
    - ports: [{port: 3000}]
      from: {{ toJson $.Values.networkPolicy.clients }}
    {{- end }}
{{- end }}
