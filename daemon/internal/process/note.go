package process

import (
	"encoding/json"
	"time"

	"github.com/bulkhead-vm/bulkhead"
)

// maxNote keeps a process's note well within the limit on a label.
const maxNote = 16 << 10

// Note is what a listing shows and the agent does not keep. It rides in the
// process's label, so it follows the process through forks and restarts.
type Note struct {
	Tag      string            `json:"tag,omitempty"`
	Dir      string            `json:"cwd,omitempty"`
	Env      map[string]string `json:"envs,omitempty"`
	Deadline time.Time         `json:"deadline,omitzero"`
	Started  time.Time         `json:"started,omitzero"`
	// Stdin is set if its input is left open.
	Stdin bool `json:"stdin,omitempty"`
}

func (n Note) encode() string {
	n.Started = time.Now().UTC()
	data, _ := json.Marshal(n) // strings and a near time cannot fail
	if len(data) > maxNote && n.Env != nil {
		n.Env = nil
		return n.encode()
	}
	return string(data)
}

// ReadNote returns what a process was started with.
func ReadNote(p *bulkhead.Process) (n Note) {
	_ = json.Unmarshal([]byte(p.Label), &n) // an embedder's label is no note
	return n
}
