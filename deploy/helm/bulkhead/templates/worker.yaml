{{- $name := .Release.Name }}
{{- $self := list . "worker" }}
{{- $worker := .Values.worker }}
{{- $scales := gt (int $worker.maxReplicas) (int $worker.minReplicas) }}
{{- if not (hasPrefix "s3://" .Values.remote.url) }}
{{- fail "set remote.url to the fleet's bucket, as in s3://BUCKET/PREFIX?region=R" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-worker
spec:
  {{- if not $scales }}
  replicas: {{ $worker.minReplicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "bulkhead.labels" $self | nindent 6 }}
  # A successor is ready before a worker's sandboxes need it.
  strategy:
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata: {{- include "bulkhead.podMetadata" $self | nindent 6 }}
    spec:
      {{- include "bulkhead.placement" $self | nindent 6 }}
      terminationGracePeriodSeconds: {{ $worker.terminationGracePeriodSeconds }}
      containers:
        # It has no liveness probe, since a restart of the container would end every sandbox.
        - name: worker
          {{- include "bulkhead.container" . | nindent 10 }}
          securityContext: {privileged: true}
          resources: {{ toJson $worker.resources }}
          ports:
            - {name: peers, containerPort: 7070}
            - {name: monitor, containerPort: 9090}
          args:
            - worker
            {{- include "bulkhead.sharedArgs" . | nindent 12 }}
            - --remote-key=/run/bulkhead-remote/key
            - --node-folder=/run/bulkhead-node
            - {{ include "bulkhead.arg" (print "--remote=" .Values.remote.url) }}
            - {{ include "bulkhead.arg" (print "--cpu-model=" $worker.cpuModel) }}
            {{- range $flag, $values := dict "allow" .Values.allow "deny" .Values.deny "registry" .Values.registries "template" .Values.templates "cluster-range" .Values.clusterRanges }}
            {{- range $values }}
            - {{ include "bulkhead.arg" (print "--" $flag "=" .) }}
            {{- end }}
            {{- end }}
            {{- range $worker.extraArgs }}
            - {{ toJson . }}
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            {{- with .Values.traces }}
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ toJson . }}}
            {{- end }}
            {{- range $worker.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          {{- with .Values.remote.credentialsSecret }}
          envFrom:
            - secretRef: {name: {{ toJson . }}}
          {{- end }}
          volumeMounts:
            - {name: run, mountPath: /run}
            - {name: state, mountPath: /var/lib/bulkhead}
            - {name: node, mountPath: /run/bulkhead-node}
            - {name: remote, mountPath: /run/bulkhead-remote, readOnly: true}
            {{- include "bulkhead.sharedMounts" . | nindent 12 }}
      volumes:
        # Sandboxes' secrets are kept here, off the disk.
        - {name: run, emptyDir: {medium: Memory}}
        - {{ merge (dict "name" "state") (ternary (omit $worker.state "emptyDir") $worker.state (gt (len $worker.state) 1)) | toJson }}
        - {name: node, hostPath: {path: /run/bulkhead-node, type: DirectoryOrCreate}}
        - name: remote
          secret: {secretName: {{ .Values.remote.keySecret | default (print $name "-remote") | toJson }}}
        {{- include "bulkhead.sharedVolumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-workers
spec:
  clusterIP: None
  selector: {{- include "bulkhead.labels" $self | nindent 4 }}
  ports:
    - {name: peers, port: 7070}
{{- if $scales }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-worker}
  minReplicas: {{ $worker.minReplicas }}
  maxReplicas: {{ $worker.maxReplicas }}
  metrics:
    {{- range list "cpu" "memory" }}
    - type: Resource
      resource: {name: {{ . }}, target: {type: Utilization, averageUtilization: {{ $worker.targetUtilization }}}}
    {{- end }}
    {{- with $worker.targetLoad }}
    - type: Pods
      pods: {metric: {name: bulkhead_worker_load}, target: {type: AverageValue, averageValue: {{ quote . }}}}
    {{- end }}
  behavior:
    # Each worker that goes has its sandboxes to move.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
