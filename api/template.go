package api

import "time"

// Template is a name that creates start from: an image, a size, and the commands that get it
// ready. Name one in [Spec.Snapshot].
type Template struct {
	// Name is up to 128 letters, digits, dashes and underscores, in either case. It may end in
	// :TAG, and with none the tag is "default".
	Name string `json:"name"`
	// Image is pulled if the store lacks it. The template keeps what the name stands for now.
	Image string `json:"image,omitempty"`
	// The size is as in [Spec].
	CPUs     int    `json:"cpus,omitempty"`
	CPUModel string `json:"cpu_model,omitempty"`
	Memory   int64  `json:"memory,omitempty"`
	Disk     int64  `json:"disk,omitempty"`

	// Start is a command for /bin/sh, which goes on running in every sandbox. Ready is repeated until
	// it succeeds, for up to ten minutes, and then the snapshot is taken. Either may be empty.
	Start string `json:"start,omitempty"`
	Ready string `json:"ready,omitempty"`
	// Policy says what those two may reach. It has no secrets, and no sandbox inherits it.
	Policy *Policy `json:"-"`

	// Public lets every key of a daemon start from it. Only the operator can set it.
	Public bool `json:"public,omitempty"`
	// Created is set by the engine.
	Created time.Time `json:"created,omitzero"`
}

// The labels that the engine and the daemon put on what they store.
const (
	// LabelOwner names the key that a snapshot or a volume belongs to.
	LabelOwner = "bulkhead.owner"
	// LabelTemplate marks the snapshot of a template, which listings leave out.
	LabelTemplate = "bulkhead.template"
)
