package client

import "time"

// Spec describes a sandbox. The zero value is the daemon's default root, with no
// network and no deadline. Fields mean what they do in package bulkhead's Spec.
type Spec struct {
	// Set at most one of Image, RootFS and Snapshot. RootFS is a path on the daemon's
	// host, which a key may not give. Snapshot may name one of the daemon's templates.
	Image    string `json:"image,omitempty"`
	RootFS   string `json:"rootfs,omitempty"`
	Snapshot string `json:"snapshot,omitempty"`
	Cold     bool   `json:"cold,omitempty"`

	CPUs     int     `json:"cpus,omitempty"`
	CPUModel string  `json:"cpu_model,omitempty"`
	Memory   int64   `json:"memory,omitempty"`
	Disk     int64   `json:"disk,omitempty"`
	Limits   Limits  `json:"limits,omitzero"`
	Volumes  []Mount `json:"volumes,omitempty"`

	Env    []string `json:"env,omitempty"`
	User   string   `json:"user,omitempty"`
	Dir    string   `json:"dir,omitempty"`
	Policy *Policy  `json:"policy,omitempty"`

	// Labels is what E2B calls metadata, up to 32 KiB.
	Labels map[string]string `json:"labels,omitempty"`
	// Timeout is how long the sandbox runs, from its creation or from a resume,
	// before it is removed or, with SuspendOnTimeout, suspended. Zero is no limit.
	Timeout          time.Duration `json:"timeout,omitempty"`
	SuspendOnTimeout bool          `json:"suspend_on_timeout,omitempty"`
	// PublicPorts lets HTTP requests reach the guest's ports without a token.
	PublicPorts bool `json:"public_ports,omitempty"`
	// AutoResume lets any request wake it from a suspension that was asked for.
	AutoResume bool `json:"auto_resume,omitempty"`
	// IdempotencyKey makes a repeated Create return the same sandbox, while it exists.
	IdempotencyKey string `json:"-"`
}

// Limits bounds what a sandbox takes from its neighbours. A zero rate is no limit.
type Limits struct {
	CPU            float64 `json:"cpu,omitempty"`
	DiskBytes      int64   `json:"disk_bytes,omitempty"`
	DiskOps        int64   `json:"disk_ops,omitempty"`
	NetworkBytes   int64   `json:"network_bytes,omitempty"`
	NetworkPackets int64   `json:"network_packets,omitempty"`
	HostDiskBytes  int64   `json:"host_disk_bytes,omitempty"`
	HostDiskOps    int64   `json:"host_disk_ops,omitempty"`
}

// Mount puts a volume in a sandbox.
type Mount struct {
	Volume   string `json:"volume"`
	Path     string `json:"path"`
	ReadOnly bool   `json:"read_only,omitempty"`
}

// Policy says what a sandbox may reach, in rules as --allow and --deny take them.
type Policy struct {
	Allow []string `json:"allow,omitempty"`
	Deny  []string `json:"deny,omitempty"`
	// Secrets are never returned.
	Secrets []Secret `json:"secrets,omitempty"`
}

// Secret is a value that is added to a sandbox's requests, and that the guest never has.
type Secret struct {
	Name       string    `json:"name"`
	Value      string    `json:"value"`
	Hosts      []string  `json:"hosts"`
	Headers    []string  `json:"headers,omitempty"`
	Expires    time.Time `json:"expires,omitzero"`
	Unscrubbed bool      `json:"unscrubbed,omitempty"`
}

// String returns the name alone.
func (s Secret) String() string { return s.Name }

// Sandbox describes a sandbox.
type Sandbox struct {
	ID string `json:"id"`
	// State is "running", "paused", "suspended", or "ended" for the cause in Error.
	State string `json:"state"`
	Error string `json:"error,omitempty"`
	// Held means that a write of the guest's has found the host's disk full, and waits for room.
	Held bool `json:"held,omitempty"`
	// MissingSecrets names the secrets whose values are gone, until SetPolicy gives them again.
	MissingSecrets []string `json:"missing_secrets,omitempty"`
	// Owner names the key that made it. It is empty for the operator.
	Owner    string    `json:"owner,omitempty"`
	Created  time.Time `json:"created"`
	Deadline time.Time `json:"deadline,omitzero"`
	// Template names the image, snapshot or template that it was made from.
	Template string            `json:"template"`
	CPUs     int               `json:"cpus"`
	CPUModel string            `json:"cpu_model"`
	Memory   int64             `json:"memory"`
	Disk     int64             `json:"disk"`
	Network  bool              `json:"network"`
	Labels   map[string]string `json:"labels,omitempty"`
	// PortToken, in the header E2B-Traffic-Access-Token, opens its ports and nothing else.
	PortToken string `json:"port_token,omitempty"`
}

// Console is the end of a guest kernel's console, with control characters escaped.
type Console struct {
	Text string `json:"text"`
}

// Stats holds a running or paused sandbox's counters.
type Stats struct {
	Devices []Device `json:"devices"`
}

// Device is as in package bulkhead.
type Device struct {
	Name          string `json:"name"`
	Notifications uint64 `json:"notifications"`
	Requests      uint64 `json:"requests"`
	Interrupts    uint64 `json:"interrupts"`
	Failures      uint64 `json:"failures"`
	LastFailure   string `json:"last_failure,omitempty"`
	Held          bool   `json:"held,omitempty"`
}

// Snapshot describes a stored copy of a sandbox.
type Snapshot struct {
	Name    string    `json:"name"`
	Created time.Time `json:"created"`
	Sandbox string    `json:"sandbox"`
	Memory  int64     `json:"memory"`
	// Size is the space that its files take, most of it shared with others.
	Size int64 `json:"size"`
}

// Volume is a disk that outlives the sandboxes that mount it.
type Volume struct {
	Name string `json:"name"`
	Size int64  `json:"size,omitempty"`
}

// Image describes a stored image.
type Image struct {
	Name   string `json:"name"`
	Digest string `json:"digest,omitempty"`
	Size   int64  `json:"size,omitempty"`
}

// Event is something that happened to a sandbox.
type Event struct {
	Time time.Time `json:"time"`
	// Kind is "created", "paused", "suspended", "resumed", "snapshotted",
	// "rolled_back", "restarted", "policy_set", "held", "released", "ended",
	// "removed" or "network". The last event of
	// a reader that fell behind is "overflow".
	Kind    string `json:"kind"`
	Sandbox string `json:"sandbox,omitempty"`
	// Detail is the cause, or the snapshot's name.
	Detail string `json:"detail,omitempty"`
	// Network is a record of the network's audit.
	Network any `json:"network,omitempty"`
}

// ReasonRate is the [Error.Reason] of a request that came faster than its key allows.
const ReasonRate = "rate_limited"

// Error is a refusal or a failure of the daemon's.
type Error struct {
	// Status is an HTTP status.
	Status  int    `json:"code"`
	Message string `json:"message"`
	// Reason tells apart causes that share a status.
	Reason string `json:"error_code,omitempty"`
}

func (e *Error) Error() string { return e.Message }
