package daemon

import (
	"encoding/json"

	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
	"github.com/bulkhead-vm/bulkhead/internal/storage/remote"
)

// heldImages returns the digests of the images that a key has used, by name. A fleet has them in its
// catalog, under the key's ID too, since a new key of that name may have other grants.
func (s *Server) heldImages(key keys.Key) (held map[string]string, err error) {
	if s.worker == nil {
		return s.keys.Images(key.Name)
	}
	item, err := s.engine.Catalog().Get(s.stopping, remote.HeldImages, key.Name+"."+key.ID)
	if err != nil {
		return nil, err
	}
	return decodeHeld(item.Value)
}

func decodeHeld(value json.RawMessage) (held map[string]string, err error) {
	held = map[string]string{}
	if value != nil {
		err = json.Unmarshal(value, &held)
	}
	return held, err
}

func (s *Server) addHeldImage(key keys.Key, name, digest string) error {
	if s.worker == nil {
		return s.keys.AddImage(key.Name, name, digest)
	}
	defer s.engine.Catalog().Settle(s.stopping)
	return s.engine.Catalog().Update(s.stopping, remote.HeldImages, key.Name+"."+key.ID, func(value json.RawMessage) (any, error) {
		held, err := decodeHeld(value)
		if err != nil {
			return nil, err
		}
		return held, keys.Hold(held, name, digest)
	})
}
