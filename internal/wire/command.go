package wire

import (
	"io"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// Command is the first frame of a request to start one. With Stdin, Data frames follow, and an End.
type Command struct {
	Args     []protocol.Text   `json:"args"`
	Env      []protocol.Text   `json:"env,omitempty"`
	Dir      protocol.Text     `json:"dir,omitempty"`
	User     protocol.Text     `json:"user,omitempty"`
	Terminal *api.TerminalSize `json:"terminal,omitempty"`
	Stdin    bool              `json:"stdin,omitempty"`
	// Detach starts it with nobody attached. No input follows, and the response has only the PID.
	Detach  bool          `json:"detach,omitempty"`
	Timeout time.Duration `json:"timeout,omitempty"`
}

// Progress is a message among the Data and Stderr frames that a command's output comes in. The
// first has PID, and the last has Exit or Failure. One that is empty only keeps the stream alive.
type Progress struct {
	PID     int          `json:"pid,omitempty"`
	Exit    *Exit        `json:"exit,omitempty"`
	Failure *api.Failure `json:"failure,omitempty"`
}

// Exit is as [api.ExitError], and zero for a success.
type Exit struct {
	Code        int  `json:"code"`
	Signal      int  `json:"signal,omitempty"`
	OutOfMemory bool `json:"out_of_memory,omitempty"`
}

// Signal is for a command's process group.
type Signal struct {
	// Name is as in "SIGTERM".
	Name string `json:"name"`
}

// Frames reads r and writes w as frames. Either may be nil, and neither is closed.
func Frames(r io.Reader, w io.Writer) *protocol.Conn { return protocol.NewConn(halves{r, w}) }

type halves struct {
	io.Reader
	io.Writer
}

func (halves) Close() error { return nil }
