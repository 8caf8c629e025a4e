package rpc

// Empty is a message with no fields.
type Empty struct{}

// The reasons for which a command does not start.
const (
	ReasonCommandNotFound = "command_not_found"
	ReasonCannotRun       = "cannot_run"
)

// Command is what a process runs.
type Command struct {
	Program string            `json:"cmd"`
	Args    []string          `json:"args,omitempty"`
	Env     map[string]string `json:"envs,omitempty"`
	Dir     string            `json:"cwd,omitempty"`
}

// Terminal asks for a terminal, or for a new size.
type Terminal struct {
	Size struct {
		Columns uint16 `json:"cols,omitempty"`
		Rows    uint16 `json:"rows,omitempty"`
	} `json:"size"`
}

// Start starts a process. Stdin defaults to true.
type Start struct {
	Command  Command   `json:"process"`
	Terminal *Terminal `json:"pty,omitempty"`
	Tag      string    `json:"tag,omitempty"`
	Stdin    *bool     `json:"stdin,omitempty"`
	// Exact is Bulkhead's addition: /bin/sh does not stand in for a missing bash.
	Exact bool `json:"exact,omitempty"`
}

// Selector picks a process by one of its fields.
type Selector struct {
	PID int    `json:"pid,omitempty"`
	Tag string `json:"tag,omitempty"`
}

// Target is a request that only names a process.
type Target struct {
	Process Selector `json:"process"`
}

// Resize sets the size of a process's terminal.
type Resize struct {
	Target
	Terminal Terminal `json:"pty"`
}

// Data is a piece of input.
type Data struct {
	Stdin    []byte `json:"stdin,omitempty"`
	Terminal []byte `json:"pty,omitempty"`
}

// Input writes to a process.
type Input struct {
	Target
	Input Data `json:"input"`
}

// InputEvent is a part of a stream of input. The first names the process.
type InputEvent struct {
	Start *Target `json:"start,omitempty"`
	Data  *struct {
		Input Data `json:"input"`
	} `json:"data,omitempty"`
	KeepAlive *Empty `json:"keepalive,omitempty"`
}

// Signal sends a signal, named as in "SIGNAL_SIGTERM".
type Signal struct {
	Target
	Signal string `json:"signal"`
	// Group is Bulkhead's addition: the process's group gets the signal.
	Group bool `json:"group,omitempty"`
}

// Process describes a running process.
type Process struct {
	Selector
	Command Command `json:"config"`
}

// Processes lists the running processes.
type Processes struct {
	Processes []Process `json:"processes,omitempty"`
}

// Output is a piece of output.
type Output struct {
	Stdout   []byte `json:"stdout,omitempty"`
	Stderr   []byte `json:"stderr,omitempty"`
	Terminal []byte `json:"pty,omitempty"`
}

// Exit says how a process ended. After a signal, Code is -1.
type Exit struct {
	Code   int    `json:"exitCode"`
	Exited bool   `json:"exited"`
	Status string `json:"status"`
	Error  string `json:"error,omitempty"`
	// These are Bulkhead's additions.
	Signal      int  `json:"signal,omitempty"`
	OutOfMemory bool `json:"outOfMemory,omitempty"`
}

// ProcessEvent has one field set.
type ProcessEvent struct {
	Start     *Selector `json:"start,omitempty"`
	Output    *Output   `json:"data,omitempty"`
	Exit      *Exit     `json:"end,omitempty"`
	KeepAlive *Empty    `json:"keepalive,omitempty"`
}

// ProcessReply is a part of the stream from a process.
type ProcessReply struct {
	Event ProcessEvent `json:"event"`
}
