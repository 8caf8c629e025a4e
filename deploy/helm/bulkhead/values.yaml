remote:
  # The one value that is required: s3://BUCKET/PREFIX?region=R, with &endpoint=URL unless it is AWS's.
  url: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without one, workers use their
  # service account's web identity, or the node's role.
  credentialsSecret: ""
  # A Secret whose entry "key" encrypts the bucket. Without one the chart makes NAME-remote, and never deletes it.
  keySecret: ""

image:
  repository: localhost/bulkhead
  tag: latest
  pullPolicy: IfNotPresent
  pullSecrets: []

# These are the flags of "bulkhead serve" that have the same names.
allow: []
deny: []
registries: []
templates: []
domain: ""

# Ranges that guests must not reach, besides those that Nodes and ServiceCIDRs list.
clusterRanges: []
# How long a worker may be out of touch before it counts as lost.
lease: 15s
# The URL of a collector of traces, for OTLP over HTTP.
traces: ""

keys:
  # The quota of the key "default", which the chart makes. With null it makes none.
  default: {sandboxes: 1000, cpus: 2000, memory: 1099511627776, disk: 17592186044416, snapshots: 1000, rate: 500}
  # A Secret with the files of further keys.
  secret: ""

worker:
  minReplicas: 2
  # With as many as minReplicas there is no autoscaler.
  maxReplicas: 20
  # The share of the requests below at which the autoscaler adds workers.
  targetUtilization: 60
  # If a metrics adapter serves bulkhead_worker_load, its target, such as 700m.
  targetLoad: ""
  resources:
    requests: {cpu: "4", memory: 16Gi}
    limits: {memory: 16Gi}
  # A sandbox can move only to a node that has all of this model's features.
  cpuModel: x86-64-v3
  # Whatever has not moved by then is lost.
  terminationGracePeriodSeconds: 3600
  # The volume for disks and caches. It must be this pod's alone.
  state: {emptyDir: {}}
  serviceAccountAnnotations: {}
  extraArgs: []
  extraEnv: []
  nodeSelector: {kubernetes.io/arch: amd64}
  tolerations: []

router:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 256Mi}
  serviceType: ClusterIP
  # A Secret of type kubernetes.io/tls. Any other type of Service needs one.
  tlsSecret: ""
  nodeSelector: {kubernetes.io/arch: amd64}
  tolerations: []

networkPolicy:
  # Who may reach the API, and who the metrics, as a NetworkPolicy's "from". Empty is anyone.
  clients: []
  monitors: []
