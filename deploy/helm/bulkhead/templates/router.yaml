{{- $name := .Release.Name }}
{{- $self := list . "router" }}
{{- $router := .Values.router }}
{{- if and (ne $router.serviceType "ClusterIP") (not $router.tlsSecret) }}
{{- fail "API keys would leave the cluster in the clear; set router.tlsSecret, or keep router.serviceType ClusterIP behind a proxy that has TLS" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-router
spec:
  replicas: {{ $router.replicas }}
  selector:
    matchLabels: {{- include "bulkhead.labels" $self | nindent 6 }}
  template:
    metadata: {{- include "bulkhead.podMetadata" $self | nindent 6 }}
    spec:
      {{- include "bulkhead.placement" $self | nindent 6 }}
      terminationGracePeriodSeconds: 45
      containers:
        - name: router
          {{- include "bulkhead.container" . | nindent 10 }}
          livenessProbe:
            httpGet: {path: /healthz, port: 9090}
            timeoutSeconds: 5
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          resources: {{ toJson $router.resources }}
          ports:
            - {name: api, containerPort: 3000}
            - {name: monitor, containerPort: 9090}
          args:
            - route
            {{- include "bulkhead.sharedArgs" . | nindent 12 }}
            - --listen=:3000
            {{- if $router.tlsSecret }}
            - --tls-cert=/run/bulkhead-tls/tls.crt
            - --tls-key=/run/bulkhead-tls/tls.key
            {{- else }}
            - --no-tls
            {{- end }}
          {{- with .Values.traces }}
          env:
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ toJson . }}}
          {{- end }}
          volumeMounts:
            {{- include "bulkhead.sharedMounts" . | nindent 12 }}
            {{- if $router.tlsSecret }}
            - {name: tls, mountPath: /run/bulkhead-tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "bulkhead.sharedVolumes" . | nindent 8 }}
        {{- with $router.tlsSecret }}
        - {name: tls, secret: {secretName: {{ toJson . }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  type: {{ $router.serviceType }}
  selector: {{- include "bulkhead.labels" $self | nindent 4 }}
  ports:
    - {name: api, port: {{ if $router.tlsSecret }}443{{ else }}3000{{ end }}, targetPort: 3000}
