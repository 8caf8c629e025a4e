package daemon

import (
	"encoding/json"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead"
)

const (
	// labelRecord is on sandboxes, and labelOwner on snapshots and volumes.
	labelRecord   = "bulkhead.daemon"
	labelOwner    = "bulkhead.owner"
	labelPrefix   = "bulkhead."
	recordVersion = 1
	// maxMetadata leaves the record room within the engine's limit on labels.
	maxMetadata = 32 << 10
)

// record is all that the daemon remembers of a sandbox. It is stored.
type record struct {
	Version  int    `json:"version"`
	Owner    string `json:"owner,omitempty"`
	Seed     string `json:"seed,omitempty"` // of its tokens
	Template string `json:"template,omitempty"`
	// Once is the idempotency key of the request that made it, and Request that one's hash.
	Once    string `json:"once,omitempty"`
	Request string `json:"request,omitempty"`

	Deadline         time.Time     `json:"deadline,omitzero"`
	Timeout          time.Duration `json:"timeout,omitempty"` // what a resume grants by default
	SuspendOnTimeout bool          `json:"suspend_on_timeout,omitempty"`
	// Parked is when it was suspended on purpose, which stops its deadline. One that
	// was suspended for being idle is not parked, and counts as running for E2B.
	Parked time.Time `json:"parked,omitzero"`
	// Retention is how long it may stay parked. Zero is for ever.
	Retention time.Duration `json:"retention,omitempty"`
	// AutoResume lets a request to its ports, commands or files wake it when it is parked.
	AutoResume bool `json:"auto_resume,omitempty"`
	// Drained is set from a drain until it runs again, and stops its deadline.
	Drained *drained `json:"drained,omitempty"`

	PublicPorts bool       `json:"public_ports,omitempty"`
	Volumes     []e2bMount `json:"volumes,omitempty"`

	// Metadata is stored as labels of its own.
	Metadata map[string]string `json:"-"`
}

func checkMetadata(metadata map[string]string) error {
	size := 0
	for name, value := range metadata {
		if strings.HasPrefix(name, labelPrefix) {
			return invalid("metadata %.100q: names that start with %q are reserved", name, labelPrefix)
		}
		if size += len(name) + len(value) + 1; size > maxMetadata {
			return invalid("the metadata is over %d bytes", maxMetadata)
		}
	}
	return nil
}

func (r record) labels() map[string]string {
	r.Version = recordVersion
	data, _ := json.Marshal(r) // none of its types can fail
	labels := map[string]string{}
	maps.Copy(labels, r.Metadata)
	labels[labelRecord] = string(data)
	return labels
}

// readRecord takes a sandbox that no daemon made for the operator's.
func readRecord(labels map[string]string) (*record, error) {
	r := &record{Metadata: maps.Clone(labels)}
	text, ok := labels[labelRecord]
	if !ok {
		return r, nil
	}
	delete(r.Metadata, labelRecord)
	if err := json.Unmarshal([]byte(text), r); err != nil || r.Version < 1 {
		return nil, fmt.Errorf("the daemon's record is %w", bulkhead.ErrCorrupt)
	}
	if r.Version > recordVersion {
		return nil, fmt.Errorf("the daemon's record has version %d: %w", r.Version, bulkhead.ErrVersion)
	}
	return r, nil
}

// run starts the clock.
func (r *record) run(timeout time.Duration) {
	r.Parked, r.Drained, r.Deadline, r.Timeout = time.Time{}, nil, time.Time{}, timeout
	if timeout != 0 {
		r.Deadline = time.Now().Add(timeout).UTC()
	}
}

// stopped reports whether the clock is.
func (r *record) stopped() bool { return !r.Parked.IsZero() || r.Drained != nil }

// restart starts the clock again: afresh if it was parked, and otherwise where it stopped.
func (r *record) restart() {
	switch {
	case !r.Parked.IsZero():
		r.run(r.Timeout)
	case r.Drained != nil && !r.Deadline.IsZero():
		r.Deadline = r.Deadline.Add(time.Since(r.Drained.At))
	}
	r.Drained = nil
}

// due returns when the sandbox's time is up, or zero.
func (r *record) due() time.Time {
	switch {
	case r.Parked.IsZero() && r.Drained == nil:
		return r.Deadline
	case !r.Parked.IsZero() && r.Retention != 0:
		return r.Parked.Add(r.Retention)
	}
	return time.Time{}
}
