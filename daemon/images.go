package daemon

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/storage/login"
)

// All keys share one store of images, but each has only those that it could have pulled by
// itself: the public ones, and those that the operator has granted it. Beside those it
// has its own, which it made.

type progressFunc = func(api.ImageProgress)

// resolveImage is the one way from a caller and a name to the stored name of an image that it
// may use. A key's own comes first. It pulls one that the caller lacks. progress may be nil.
func (s *Server) resolveImage(ctx context.Context, who caller, name string, progress progressFunc) (string, error) {
	found, err := s.storedImage(who, name)
	if !errors.Is(err, api.ErrImageNotFound) || image.CheckOrdinary(name) != nil {
		return found.Name, err
	}
	if who.operator {
		found, err = s.operatorsPull(ctx, name, progress)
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
func (s *Server) obtainImage(ctx context.Context, who caller, name string, refresh bool, progress progressFunc) (found api.ImageInfo, err error) {
	if err := s.ceiling.checkImage(who, name); err != nil {
		return found, err
	}
	if name, err = image.NormalName(name); err != nil {
		return found, err
	}
	held, err := s.heldImages(who.Key)
	if err != nil {
		return found, err
	}
	if found, err = s.engine.Image(name); err == nil && !refresh && hasImage(held, &found) {
		return found, nil
	}
	if err == nil && !refresh && who.Grants(name) {
		return s.holdImage(ctx, who, func() (api.ImageInfo, error) { return found, nil })
	}
	return s.sharePull(ctx, who, pullKey{image: name}, progress, func(ctx context.Context, progress progressFunc) (api.ImageInfo, error) {
		return s.holdImage(ctx, who, func() (api.ImageInfo, error) { return s.keysPull(ctx, who, name, progress) })
	})
}

// keysPull uses the daemon's credentials only for what the key has been granted.
func (s *Server) keysPull(ctx context.Context, who caller, name string, progress progressFunc) (api.ImageInfo, error) {
	if who.Grants(name) {
		return s.engine.PullImage(ctx, name, progress)
	}
	found, err := s.engine.PullPublicImage(ctx, name, progress)
	if errors.Is(err, image.ErrDenied) || errors.Is(err, api.ErrImageNotFound) {
		err = causedBy(api.ErrImageNotFound, http.StatusNotFound,
			fmt.Sprintf("no public image %q was found, and the operator has not granted the key a private one", name))
	}
	return found, err
}

// holdImage has get run if the key has disk left, and then records its image as the key's.
func (s *Server) holdImage(ctx context.Context, who caller, get func() (api.ImageInfo, error)) (api.ImageInfo, error) {
	room := &claim{quota: load{disk: 1}} // its size is not known yet
	if _, err := s.reserve(ctx, who, room); err != nil {
		return api.ImageInfo{}, err
	}
	defer s.release(room)
	found, err := get()
	if err != nil {
		return found, err
	}
	defer s.countStored()
	defer s.lockShelf(who)()
	// A later key of that name must not inherit what this one was granted.
	if now, err := s.known(s.keys.Get(who.Name)); err != nil || now.ID != who.ID {
		return api.ImageInfo{}, errStranger
	}
	if err := s.addHeldImage(who.Key, found.Name, found.Digest); err != nil {
		return found, fmt.Errorf("record the key's image: %w", err)
	}
	return found, nil
}

func (s *Server) operatorsPull(ctx context.Context, name string, progress progressFunc) (api.ImageInfo, error) {
	name, err := image.NormalName(name)
	if err != nil {
		return api.ImageInfo{}, err
	}
	return s.sharePull(ctx, theOperator, pullKey{image: name}, progress, func(ctx context.Context, progress progressFunc) (api.ImageInfo, error) {
		defer s.countStored() // a key may hold the name
		return s.engine.PullImage(ctx, name, progress)
	})
}

// pullWith pulls with credentials that the caller brought, and returns the stored name. For a
// key it is one of its own, so no other gains the image. progress may be nil.
func (s *Server) pullWith(ctx context.Context, who caller, name string, credentials login.Credentials, progress progressFunc) (string, error) {
	if err := image.CheckOrdinary(name); err != nil {
		return "", err
	}
	name, err := image.NormalName(name)
	if err != nil {
		return "", err
	}
	if err := s.ceiling.checkImage(who, name); err != nil {
		return "", err
	}
	key := pullKey{image: name, own: true, login: credentials}
	found, err := s.sharePull(ctx, who, key, progress, func(ctx context.Context, progress progressFunc) (api.ImageInfo, error) {
		if err := s.engine.CheckDisk(); err != nil {
			return api.ImageInfo{}, err
		}
		stored, release, err := s.reserveName(ctx, who, name)
		if err != nil {
			return api.ImageInfo{}, err
		}
		defer release()
		info, err := s.engine.ImageStore().PullAs(ctx, name, stored, credentials, progress)
		return engine.DescribeImage(info), err
	})
	return found.Name, err
}

// hasImage goes by the digest too, since a public name can come to stand for a private image.
func hasImage(held map[string]string, image *api.ImageInfo) bool {
	return held[image.Name] == image.Digest
}

// refreshImage asks the registry what a name stands for now.
func (s *Server) refreshImage(ctx context.Context, who caller, name string, progress progressFunc) (api.ImageInfo, error) {
	if who.operator {
		return s.operatorsPull(ctx, name, progress)
	}
	if _, err := s.storedImage(who, name); err == nil {
		return api.ImageInfo{}, causedBy(api.ErrExists, http.StatusConflict,
			fmt.Sprintf("the key has an image of its own named %q, which would hide the registry's; remove it first", name))
	} else if !errors.Is(err, api.ErrImageNotFound) {
		return api.ImageInfo{}, err
	}
	return s.obtainImage(ctx, who, name, true, progress)
}

// openImage opens an image that the caller's listing has, and never pulls. It judges the image
// that it has opened, since a name can move.
func (s *Server) openImage(who caller, name string) (*image.Image, error) {
	if who.operator {
		return s.engine.OpenImage(name)
	}
	own, err := image.OwnedName(who.Name, name)
	if err != nil {
		return nil, err
	}
	if img, err := s.engine.OpenImage(own); !errors.Is(err, api.ErrImageNotFound) {
		return img, err
	}
	held, err := s.heldImages(who.Key)
	if err != nil {
		return nil, err
	}
	img, err := s.engine.OpenImage(name)
	if err == nil {
		if s.shares(who, held, engine.DescribeImage(img.Info)) {
			return img, nil
		}
		_ = img.Close() // it was only read
	} else if !errors.Is(err, api.ErrImageNotFound) {
		return nil, err
	}
	return nil, causedBy(api.ErrImageNotFound, http.StatusNotFound, fmt.Sprintf("the key has no image %q; pull or build it first", name))
}

// shares reports whether a key may use a stored image that is no key's own.
func (s *Server) shares(who caller, held map[string]string, found api.ImageInfo) bool {
	return s.ceiling.allowsImage(who, found.Name) && (who.Grants(found.Name) || hasImage(held, &found))
}
