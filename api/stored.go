package api

import "time"

// Snapshot describes a stored copy of a sandbox: its memory, vCPUs, devices and
// disk. It needs nothing else in the state folder but its volumes.
type Snapshot struct {
	// Name is for [Spec.Snapshot] and for a rollback.
	Name    string    `json:"name"`
	Created time.Time `json:"created"`
	// Sandbox is the ID of the sandbox that it was taken of.
	Sandbox string `json:"sandbox"`
	// Checkpoint marks one that [Checkpoints] took, and will remove.
	Checkpoint bool   `json:"checkpoint,omitempty"`
	Image      string `json:"image,omitempty"`
	CPUs       int    `json:"cpus"`
	CPUModel   string `json:"cpu_model"`
	Memory     int64  `json:"memory"`
	Disk       int64  `json:"disk"`
	Network    bool   `json:"network"`
	// Size is the space that its files take, most of it shared with others.
	Size   int64             `json:"size"`
	Labels map[string]string `json:"labels,omitempty"`
}

// SnapshotOptions describes a snapshot to take. The zero value works.
type SnapshotOptions struct {
	// Name is up to 128 letters, digits, dots, dashes and underscores. The default is a random one.
	Name string
	// Labels defaults to the sandbox's.
	Labels map[string]string
}

// ForkOptions describes forks to make. The zero value works.
type ForkOptions struct {
	// Labels defaults to the parent's.
	Labels map[string]string
	// Timeout defaults to the parent's, which each fork gets afresh.
	Timeout time.Duration
}

// Volume is a disk that outlives the sandboxes that mount it.
type Volume struct {
	// Name is up to 128 letters, digits, dots, dashes and underscores.
	Name string `json:"name"`
	// Size is as for [Spec.Disk]. The host gives only what is used.
	Size   int64             `json:"size,omitempty"`
	Labels map[string]string `json:"labels,omitempty"`
	// Created is set by the engine.
	Created time.Time `json:"created,omitzero"`
}

// ImageInfo describes a stored image.
type ImageInfo struct {
	// Name is in its normal form, such as "python:3.13".
	Name string `json:"name"`
	// Digest is that of the index or manifest that the name stood for. A docker
	// save archive gives its config's, and a plain root that of its tar stream.
	Digest string `json:"digest"`
	// Size is the space that the image's layers take on the host, in bytes.
	// Images store the layers that they share once.
	Size  int64     `json:"size"`
	Added time.Time `json:"added"`

	// These are the image's ENV, USER, WORKDIR, ENTRYPOINT and CMD.
	Env        []string `json:"env,omitempty"`
	User       string   `json:"user,omitempty"`
	WorkDir    string   `json:"workdir,omitempty"`
	Entrypoint []string `json:"entrypoint,omitempty"`
	Cmd        []string `json:"cmd,omitempty"`
}

// ImageProgress says how far a pull, an import or a push has come. It is reported often,
// one call at a time.
type ImageProgress struct {
	// Waiting is set while another pull converts the same layers.
	Waiting bool `json:"waiting,omitempty"`
	// Layer counts from 1 to Layers. Both are 0 while an import reads its file
	// or plain folder.
	Layer  int `json:"layer,omitempty"`
	Layers int `json:"layers,omitempty"`
	// Done and Total count the bytes read, over all layers. Total is 0 if unknown.
	Done  int64 `json:"done,omitempty"`
	Total int64 `json:"total,omitempty"`
}

// ImageLimits bounds what one image may cost to pull or import. Each limit counts
// over all layers, with the files that later layers replace. A field that is not
// positive takes its default.
type ImageLimits struct {
	// Size bounds the bytes read, and the bytes unpacked. Default 128 GiB.
	Size int64
	// Ratio bounds the bytes unpacked for each byte read, beyond the first GiB.
	// Default 100.
	Ratio int64
	// Entries bounds files, folders, links and whiteouts. Default 2,000,000.
	Entries int64
	// Metadata bounds the bytes of names, link targets and extended attributes,
	// which are held in memory. Default 256 MiB.
	Metadata int64
}
