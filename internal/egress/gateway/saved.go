package gateway

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/bulkhead-vm/bulkhead/netfilter"
)

const (
	savedVersion = 1
	maxFlows     = 8192

	// MaxSavedBytes bounds what [Network.Save] returns.
	MaxSavedBytes = 6 << 20
)

var errDamaged = errors.New("the saved network state is damaged")

// saved is stored with a snapshot.
type saved struct {
	Version int `json:"version"`
	savedNames
	Flows []netfilter.Flow `json:"flows,omitempty"`
}

// Flows lists the guest's connections, for [Network.Save].
func (n *Network) Flows() ([]netfilter.Flow, error) {
	// Asking walks a table that the whole host shares.
	if !n.connected.Load() {
		return nil, nil
	}
	return n.link.Flows()
}

// Save returns what to keep with a snapshot: the addresses that the guest has been given
// for names, and the connections to reset in a copy. It holds no secret. The guest may run
// on after its snapshot, so flows should be those from both before and after.
func (n *Network) Save(flows ...netfilter.Flow) []byte {
	slices.SortFunc(flows, func(a, b netfilter.Flow) int {
		return cmp.Or(cmp.Compare(a.GuestPort, b.GuestPort), a.Remote.Compare(b.Remote))
	})
	flows = slices.Compact(flows)
	data, _ := json.Marshal(saved{savedVersion, n.names.save(), flows[:min(len(flows), maxFlows)]}) // none of these can fail
	return data
}

// decodeSaved takes no data for a guest that has had no network yet.
func decodeSaved(data []byte) (s saved, err error) {
	if len(data) == 0 {
		return s, nil
	}
	if len(data) > MaxSavedBytes {
		return s, errDamaged
	}
	err = json.Unmarshal(data, &s)
	if s.Version > savedVersion {
		return s, fmt.Errorf("the saved network state is version %d, and this Bulkhead reads version %d; upgrade Bulkhead", s.Version, savedVersion)
	}
	if err != nil || s.Version != savedVersion || len(s.Flows) > maxFlows {
		return s, errDamaged
	}
	return s, nil
}

func (n *Network) restore(data []byte) error {
	s, err := decodeSaved(data)
	if err != nil {
		return err
	}
	if err := n.names.restore(s.savedNames); err != nil || len(s.Flows) == 0 {
		return err
	}
	return n.link.Reset(s.Flows)
}
