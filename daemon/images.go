package daemon

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// All keys share one store of images, but each has only those that it could have pulled by
// itself: the public ones, and those that the operator has granted it. Beside those it
// has its own, which it made.

// resolveImage is the one way from a caller and a name to the stored name of an image that it
// may use. A key's own comes first. It pulls one that the caller lacks. progress may be nil.
func (s *Server) resolveImage(ctx context.Context, who caller, name string, progress func(api.ImageProgress)) (string, error) {
	found, err := s.storedImage(who, name)
	if !errors.Is(err, api.ErrImageNotFound) || image.CheckOrdinary(name) != nil {
		return found.Name, err
	}
	if who.operator {
		found, err = s.engine.PullImage(ctx, name, progress)
	} else {
		found, err = s.obtainImage(ctx, who, name, false, progress)
	}
	return found.Name, err
}

// storedImage finds one of a key's own images, or for the operator any.
func (s *Server) storedImage(who caller, name string) (found api.ImageInfo, err error) {
	if !who.operator {
		if name, err = image.OwnedName(who.Name, name); err != nil {
			return found, err
		}
	}
	return s.engine.Image(name)
}

// mayNameImage reports whether resolveImage could give the caller an image of that name.
func (s *Server) mayNameImage(who caller, name string) bool {
	_, err := s.storedImage(who, name)
	return err == nil || s.ceiling.allowsImage(who, name)
}

// obtainImage gets a key an image of a registry. It pulls if the key does not have the image
// yet, or with refresh.
func (s *Server) obtainImage(ctx context.Context, who caller, name string, refresh bool, progress func(api.ImageProgress)) (found api.ImageInfo, err error) {
	if err := s.ceiling.checkImage(who, name); err != nil {
		return found, err
	}
	if name, err = image.NormalName(name); err != nil {
		return found, err
	}
	held, err := s.keys.Images(who.Name)
	if err != nil {
		return found, err
	}
	found, absent := s.engine.Image(name)
	if absent == nil && !refresh && hasImage(held, &found) {
		return found, nil
	}

	room := &claim{quota: load{disk: 1}} // its size is not known yet
	if _, err := s.reserve(ctx, who, room); err != nil {
		return found, err
	}
	defer s.release(room)
	switch {
	case !who.Grants(name):
		found, err = s.engine.PullPublicImage(ctx, name, progress)
		if errors.Is(err, image.ErrDenied) || errors.Is(err, api.ErrImageNotFound) {
			err = causedBy(api.ErrImageNotFound, http.StatusNotFound,
				fmt.Sprintf("no public image %q was found, and the operator has not granted the key a private one", name))
		}
	case absent != nil || refresh:
		found, err = s.engine.PullImage(ctx, name, progress)
	}
	if err != nil {
		return found, err
	}
	defer s.countStored()
	defer s.lockShelf(who)()
	if err := s.keys.AddImage(who.Name, name, found.Digest); err != nil {
		return found, fmt.Errorf("record the key's image: %w", err)
	}
	return found, nil
}

// hasImage goes by the digest too, since a public name can come to stand for a private image.
func hasImage(held map[string]string, image *api.ImageInfo) bool {
	return held[image.Name] == image.Digest
}

// admitImage lets a create name an image.
func (s *Server) admitImage(c *call, name string) error {
	_, err := s.resolveImage(c.ctx, c.caller, name, nil)
	return err
}

func (s *Server) pullImage(c *call, in *wire.Name) (api.ImageInfo, error) {
	if c.operator {
		return s.engine.PullImage(c.ctx, in.Name, nil)
	}
	if _, err := s.storedImage(c.caller, in.Name); err == nil {
		return api.ImageInfo{}, causedBy(api.ErrExists, http.StatusConflict,
			fmt.Sprintf("the key has an image of its own named %q, which would hide the registry's; remove it first", in.Name))
	} else if !errors.Is(err, api.ErrImageNotFound) {
		return api.ImageInfo{}, err
	}
	return s.obtainImage(c.ctx, c.caller, in.Name, true, nil)
}

func (s *Server) importImage(c *call) error {
	defer s.countStored()
	info, err := s.engine.ImportStream(c.ctx, c.r.Body, c.r.PathValue("name"))
	if err == nil {
		envd.WriteJSON(c.w, http.StatusCreated, info)
	}
	return err
}

func (s *Server) images() []api.ImageInfo {
	all, err := s.engine.Images()
	if err != nil {
		s.log.Error("some images cannot be read", "error", err)
	}
	return all
}

func (s *Server) listImages(c *call, _ *none) ([]api.ImageInfo, error) {
	if c.operator {
		return s.images(), nil
	}
	held, err := s.keys.Images(c.Name)
	shown := map[string]api.ImageInfo{}
	for _, found := range s.images() {
		owner, name := image.SplitOwned(found.Name)
		_, hidden := shown[name]
		pulled := owner == "" && s.ceiling.allowsImage(c.caller, name) && (c.Grants(name) || hasImage(held, &found))
		if owner == c.Name || pulled && !hidden {
			shown[name] = c.showImage(found)
		}
	}
	list := slices.AppendSeq([]api.ImageInfo{}, maps.Values(shown))
	slices.SortFunc(list, func(a, b api.ImageInfo) int { return strings.Compare(a.Name, b.Name) })
	return list, err
}

func (s *Server) removeImage(c *call, _ *none) (none, error) {
	name := c.r.PathValue("name")
	defer s.countStored()
	if c.operator {
		return none{}, s.engine.RemoveImage(name)
	}
	stored, err := image.OwnedName(c.Name, name)
	if err != nil {
		return none{}, err
	}
	switch err = s.engine.RemoveImage(stored); {
	case errors.Is(err, api.ErrImageNotFound):
		return none{}, refuse(http.StatusForbidden, "the key has no image of its own named %q, and only the operator may remove others", name)
	case errors.Is(err, api.ErrImageInUse):
		return none{}, fmt.Errorf("%w: %s; remove the sandboxes that run it first", api.ErrImageInUse, name)
	}
	return none{}, err
}
