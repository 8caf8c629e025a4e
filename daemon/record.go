package daemon

import (
	"encoding/json"
	"strings"
)

const (
	// labelOwner is on snapshots and volumes.
	labelOwner  = "bulkhead.owner"
	labelPrefix = "bulkhead."
	maxMetadata = 32 << 10
	// With E2B's SDKs, these two stand in the metadata for a Spec's Recover and an Info's WentBack.
	labelRecover  = "bulkhead.recover"
	labelWentBack = "bulkhead.went_back"
)

// record is what the daemon has the engine store with a sandbox. One that no daemon made
// has none, and is the operator's.
type record struct {
	Owner    string `json:"owner,omitempty"`
	Name     string `json:"name,omitempty"`
	Seed     string `json:"seed,omitempty"` // of its tokens
	Template string `json:"template,omitempty"`
	// Once is the idempotency key of the request that made it, and Request that one's hash.
	Once    string `json:"once,omitempty"`
	Request string `json:"request,omitempty"`

	PublicPorts bool       `json:"public_ports,omitempty"`
	Volumes     []e2bMount `json:"volumes,omitempty"`
	// HostMask is the Host that its ports see, if not the client's.
	HostMask string `json:"host_mask,omitempty"`
}

func (r record) encode() json.RawMessage {
	data, _ := json.Marshal(r) // none of its types can fail
	return data
}

// decodeRecord leaves a sandbox whose record is damaged to the operator.
func decodeRecord(data json.RawMessage) (r record) {
	if json.Unmarshal(data, &r) != nil {
		return record{}
	}
	return r
}

func checkMetadata(metadata map[string]string) error {
	size := 0
	for name, value := range metadata {
		if strings.HasPrefix(name, labelPrefix) {
			return invalid("metadata %.100q: names that start with %q are reserved", name, labelPrefix)
		}
		size += len(name) + len(value) + 1
		if size > maxMetadata {
			return invalid("the metadata is over %d bytes", maxMetadata)
		}
	}
	return nil
}
