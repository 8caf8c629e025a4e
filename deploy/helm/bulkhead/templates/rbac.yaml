{{- $name := .Release.Name }}
{{- $namespace := .Release.Namespace }}
{{- range $role := list "worker" "router" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-{{ $role }}
  {{- if eq $role "worker" }}
  annotations: {{ toJson $.Values.worker.serviceAccountAnnotations }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-{{ $role }}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  {{- if eq $role "worker" }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, create, patch, delete]}
  # For the deletion cost, by which a scale-down takes the emptiest.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-{{ $role }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-{{ $role }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}-{{ $role }}, namespace: {{ quote $namespace }}}]
{{- end }}
---
# These list the addresses that guests must not reach.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $namespace }}.{{ $name }}-worker
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $namespace }}.{{ $name }}-worker
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $namespace }}.{{ $name }}-worker}
subjects: [{kind: ServiceAccount, name: {{ $name }}-worker, namespace: {{ quote $namespace }}}]
