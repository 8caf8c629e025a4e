package daemon

import (
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// All keys share one store of images, but each has only those that it could have pulled by
// itself: the public ones, and those that the operator has granted it.

// obtainImage is the one way from a key and a name to an image. It pulls if the key does
// not have the image yet, or with refresh.
func (s *Server) obtainImage(c *call, name string, refresh bool) (found api.ImageInfo, err error) {
	if err := s.ceiling.checkImage(c.caller, name); err != nil {
		return found, err
	}
	if name, err = image.NormalName(name); err != nil {
		return found, err
	}
	held, err := s.keys.Images(c.Name)
	if err != nil {
		return found, err
	}
	found, absent := s.engine.Image(name)
	if absent == nil && !refresh && hasImage(held, &found) {
		return found, nil
	}

	room := &claim{quota: load{disk: 1}} // its size is not known yet
	if _, err := s.reserve(c.ctx, c.caller, room); err != nil {
		return found, err
	}
	defer s.release(room)
	switch {
	case !c.Grants(name):
		found, err = s.engine.PullPublicImage(c.ctx, name, nil)
		if errors.Is(err, image.ErrDenied) || errors.Is(err, api.ErrImageNotFound) {
			err = causedBy(api.ErrImageNotFound, http.StatusNotFound,
				fmt.Sprintf("no public image %q was found, and the operator has not granted the key a private one", name))
		}
	case absent != nil || refresh:
		found, err = s.engine.PullImage(c.ctx, name, nil)
	}
	if err != nil {
		return found, err
	}
	defer s.countStored()
	defer s.lockShelf(c.caller)()
	if err := s.keys.AddImage(c.Name, name, found.Digest); err != nil {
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
	if c.operator {
		return nil
	}
	_, err := s.obtainImage(c, name, false)
	return err
}

func (s *Server) pullImage(c *call, in *wire.Name) (api.ImageInfo, error) {
	if c.operator {
		return s.engine.PullImage(c.ctx, in.Name, nil)
	}
	return s.obtainImage(c, in.Name, true)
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
	return slices.DeleteFunc(s.images(), func(image api.ImageInfo) bool {
		return !s.ceiling.allowsImage(c.caller, image.Name) || !c.Grants(image.Name) && !hasImage(held, &image)
	}), err
}

func (s *Server) removeImage(c *call, _ *none) (none, error) {
	defer s.countStored()
	return none{}, s.engine.RemoveImage(c.r.PathValue("name"))
}
