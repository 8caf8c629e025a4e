package wire

import "github.com/bulkhead-vm/bulkhead/api"

// Transfer is one line of the answer to a pull or a push. Each has one of these, and only the
// last has no Progress.
type Transfer struct {
	Progress *api.ImageProgress `json:"progress,omitempty"`
	// Image ends a pull, and Digest a push.
	Image  *api.ImageInfo `json:"image,omitempty"`
	Digest string         `json:"digest,omitempty"`
	Error  *LateError     `json:"error,omitempty"`
}

// LateError is the client's Error, for a failure that comes after the response's status.
type LateError struct {
	Status int `json:"code"`
	api.Failure
	Reason string `json:"error_code,omitempty"`
}
