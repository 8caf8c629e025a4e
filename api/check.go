package api

// Check is one line of a report on a host.
type Check struct {
	Name string `json:"name"`
	// Detail says what was found. It holds no secret.
	Detail string `json:"detail,omitempty"`
	// Problem is what stops sandboxes from running, and Warning what makes them
	// slower or less safe. With either, Remedy says what to do.
	Problem string `json:"problem,omitempty"`
	Warning string `json:"warning,omitempty"`
	Remedy  string `json:"remedy,omitempty"`
}
