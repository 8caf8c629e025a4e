package egress

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/bulkhead-vm/bulkhead/internal/egress/names"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

const (
	savedVersion = 1
	maxFlows     = 8192

	maxSavedBytes = 6 << 20
)

// saved is stored with a snapshot.
type saved struct {
	Version int `json:"version"`
	names.Saved
	Flows []netfilter.Flow `json:"flows,omitempty"`
}

// Save returns what to keep with a snapshot: the addresses that the guest has been given
// for names, and the connections to reset in a copy. It holds no secret. The guest may run
// on after its snapshot, so flows should be those from both before and after.
func (n *Network) Save(flows ...netfilter.Flow) []byte {
	slices.SortFunc(flows, func(a, b netfilter.Flow) int {
		return cmp.Or(cmp.Compare(a.GuestPort, b.GuestPort), a.Remote.Compare(b.Remote))
	})
	flows = slices.Compact(flows)
	data, _ := json.Marshal(saved{savedVersion, n.guest.Load().names.Save(), flows[:min(len(flows), maxFlows)]}) // none of these can fail
	return data
}

// decodeSaved takes no data for a guest that has had no network yet.
func decodeSaved(data []byte) (s saved, err error) {
	if len(data) == 0 {
		return s, nil
	}
	if len(data) > maxSavedBytes {
		return s, names.ErrDamaged
	}
	err = json.Unmarshal(data, &s)
	if s.Version > savedVersion {
		return s, fmt.Errorf("the saved network state is version %d, and this Bulkhead reads version %d; upgrade Bulkhead", s.Version, savedVersion)
	}
	if err != nil || s.Version != savedVersion || len(s.Flows) > maxFlows {
		return s, names.ErrDamaged
	}
	return s, nil
}
