package engine

import (
	"encoding/json"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
)

// Ending is what is kept of a sandbox that has been removed.
type Ending struct {
	api.Ending
	Tenant json.RawMessage `json:"tenant,omitempty"`
}

func (e *Ending) encode() json.RawMessage {
	data, _ := json.Marshal(e) // none of its types can fail
	return data
}

// newEnding comes before anything of the sandbox is ended.
func (s *Sandbox) newEnding(cause, by string) *Ending {
	now := s.current()
	ending := &Ending{api.Ending{Sandbox: s.id, Time: time.Now().UTC(), Cause: cause, By: by}, now.settings.Tenant}
	if now.state == api.Ended {
		ending.Failure, ending.Failed = now.cause.Error(), now.ended
	}
	return ending
}

// Ending returns nil until the sandbox has been removed.
func (s *Sandbox) Ending() *Ending { return s.ending.Load() }
