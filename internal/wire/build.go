package wire

import "github.com/bulkhead-vm/bulkhead/api"

// Build is the first frame of a request to build. The context follows as a tar stream, in
// Data frames and an End.
type Build struct {
	api.Build
	Policy *Policy `json:"policy,omitempty"`
}

// BuildReport is a message of the response. The last has Image or Failure. One that is empty
// only keeps the stream alive.
type BuildReport struct {
	Progress *api.BuildProgress `json:"progress,omitempty"`
	Image    *api.ImageInfo     `json:"image,omitempty"`
	Failure  *BuildFailure      `json:"failure,omitempty"`
}

// BuildFailure is what a refusal would have been, had the response not begun.
type BuildFailure struct {
	api.Failure
	Status int    `json:"code"`
	Reason string `json:"error_code,omitempty"`
	// Line is the Dockerfile's, if one is to blame, and Exit says how its command ended.
	Line int   `json:"line,omitempty"`
	Exit *Exit `json:"exit,omitempty"`
}

// Pruned says what a prune has freed.
type Pruned struct {
	Bytes int64 `json:"bytes"`
}
