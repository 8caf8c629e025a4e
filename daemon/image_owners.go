package daemon

import (
	"context"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
)

// maxOwnImages is for each key, whose quota bounds their size. A test lowers it.
var maxOwnImages = 1000

// reserveImage turns a caller's name for a new image into the name to store it under. It
// refuses a key that has no disk left or too many images, and counts this one until release,
// which must follow whether or not the image was made.
func (s *Server) reserveImage(ctx context.Context, who caller, name string) (stored string, release func(), err error) {
	if name, err = image.NewName(name); err != nil {
		return "", nil, err
	}
	return s.reserveName(ctx, who, name)
}

// reserveName is reserveImage of a name that is checked, and may have a digest.
func (s *Server) reserveName(ctx context.Context, who caller, name string) (stored string, release func(), err error) {
	if who.operator {
		return name, s.countStored, nil
	}
	if stored, err = image.OwnedName(who.Name, name); err != nil {
		return "", nil, err
	}
	defer s.lockShelf(who)()
	names := s.ownImageNames(who)
	if !names[stored] && len(names) >= maxOwnImages {
		return "", nil, overQuota("images of its own", int64(len(names)+1), int64(maxOwnImages))
	}
	room := &claim{quota: load{disk: 1}, image: stored} // its size is not known yet
	if _, err := s.reserve(ctx, who, room); err != nil {
		return "", nil, err
	}
	return stored, func() {
		s.countStored()
		s.release(room)
	}, nil
}

// ownImageNames has those that are being made, too. It reads the claims first, since an
// image is stored before its claim goes.
func (s *Server) ownImageNames(who caller) map[string]bool {
	names := map[string]bool{}
	s.mu.Lock()
	for c := range s.claims {
		if c.owner == who.Name && c.image != "" {
			names[c.image] = true
		}
	}
	s.mu.Unlock()
	stored, _ := s.engine.ImageStore().ListPrefix(image.OwnedPrefix(who.Name)) // a listing logs those that cannot be read
	for _, info := range stored {
		names[info.Name] = true
	}
	return names
}

// shownImage is the reverse of reserveImage and resolveImage.
func (c caller) shownImage(stored string) string {
	if owner, name := image.SplitOwned(stored); !c.operator && owner == c.Name {
		return name
	}
	return stored
}

func (c caller) showImage(info api.ImageInfo) api.ImageInfo {
	info.Name = c.shownImage(info.Name)
	return info
}
