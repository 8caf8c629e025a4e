package api

import "time"

// Info describes a sandbox.
type Info struct {
	ID      string    `json:"id"`
	State   State     `json:"state"`
	Created time.Time `json:"created"`
	// Deadline is when its time is up, if it has a limit that is running.
	Deadline time.Time `json:"deadline,omitzero"`
	// Image is empty for a root that is not an image.
	Image string `json:"image,omitempty"`
	// Snapshot names the one that it was created from, if any.
	Snapshot string            `json:"snapshot,omitempty"`
	CPUs     int               `json:"cpus"`
	CPUModel string            `json:"cpu_model"`
	Memory   int64             `json:"memory"`
	Disk     int64             `json:"disk"`
	Network  bool              `json:"network"`
	Labels   map[string]string `json:"labels,omitempty"`
	// User and Dir are those that commands get by default.
	User string `json:"user,omitempty"`
	Dir  string `json:"dir"`
	// Remote means that it is suspended in the remote store, so it is no one host's.
	Remote bool `json:"remote,omitempty"`
	// Held means that a write of the guest's has found the host's disk full, and waits for room.
	Held bool `json:"held,omitempty"`
	// MissingSecrets names the secrets whose values are gone, as they are after a reboot, on
	// another host and in a snapshot. Until the policy is set again, a request that needs one is refused.
	MissingSecrets []string `json:"missing_secrets,omitempty"`
	// Ended is when it stopped by itself.
	Ended time.Time `json:"ended,omitzero"`
	// Recover is as in [Spec], and Checkpointed when this worker took the last checkpoint that it has uploaded.
	Recover      time.Duration `json:"recover,omitempty"`
	Checkpointed time.Time     `json:"checkpointed,omitzero"`
	// WentBack is when the checkpoint was taken that it was last recovered from. All that it did from then
	// until the loss of its worker is undone.
	WentBack time.Time `json:"went_back,omitzero"`
	// PID is the VMM's, while there is one.
	PID int `json:"pid,omitempty"`
	// LastPause is how long the workload stood still for the latest snapshot or
	// fork, and LastWritten how many bytes had changed.
	LastPause   time.Duration `json:"last_pause,omitempty"`
	LastWritten int64         `json:"last_written,omitempty"`
}

// Usage is what a sandbox takes from the host, as its cgroup counts it since it
// was last created, resumed from suspension or rolled back.
type Usage struct {
	// CPU is processor time. Throttled is how long [Limits.CPU] held it back.
	CPU       time.Duration `json:"cpu"`
	Throttled time.Duration `json:"throttled"`
	// Memory counts the VMM and its page cache too. Linux before 5.19 has no peak.
	Memory     uint64 `json:"memory"`
	MemoryPeak uint64 `json:"memory_peak"`
	Threads    uint64 `json:"threads"`
	// These count what reached the host's disks.
	ReadBytes  uint64 `json:"read_bytes"`
	WriteBytes uint64 `json:"write_bytes"`
	ReadOps    uint64 `json:"read_ops"`
	WriteOps   uint64 `json:"write_ops"`
}

// GuestUsage is what a guest says of its own memory and writable disk, in bytes.
type GuestUsage struct {
	MemoryUsed  uint64 `json:"memory_used"`
	MemoryTotal uint64 `json:"memory_total"`
	DiskUsed    uint64 `json:"disk_used"`
	DiskTotal   uint64 `json:"disk_total"`
}

// Device holds the counters of one of a sandbox's devices. They count as [Usage] does.
type Device struct {
	// Name is "agent", "root", "disk", "volume-N", "vsock", "entropy", "balloon" or "network".
	Name string `json:"name"`
	// Notifications counts the times that it was told of work, Requests the buffers
	// that it handed back, and Interrupts those that it raised.
	Notifications uint64 `json:"notifications"`
	Requests      uint64 `json:"requests"`
	Interrupts    uint64 `json:"interrupts"`
	// Failures counts the host's errors, and malformed requests that stopped the device.
	Failures    uint64 `json:"failures"`
	LastFailure string `json:"last_failure,omitempty"`
	// Held is set while a disk waits for room on the host.
	Held bool `json:"held,omitempty"`
}
