package daemon

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/openapi"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

const oneImage = own + "/images/{name}"

func imageRoutes() []*route {
	return []*route{
		handle("POST "+own+"/images", "Pull an image", http.StatusCreated, (*Server).pullImage),
		handle("GET "+own+"/images", "List images", http.StatusOK, (*Server).listImages),
		handle("DELETE "+oneImage, "Remove an image; a key, one of its own", http.StatusNoContent, (*Server).removeImage),
		handle("POST "+oneImage+"/tag", "Give an image another name", http.StatusCreated, (*Server).tagImage),
		raw("GET "+oneImage+"/archive", "Export an image as an OCI archive", http.StatusOK, openapi.Body{Media: openapi.Bytes}, (*Server).exportImage),
		transfer("POST "+oneImage+"/pull", "Pull an image, and follow its progress", (*Server).followPull),
		transfer("POST "+oneImage+"/push", "Push an image to a registry, and follow its progress", (*Server).pushImage),
	}
}

func operatorsImageRoutes() []*route {
	return []*route{
		raw("PUT "+oneImage, "Import an image from a tar stream, as the operator", http.StatusCreated, jsonBody[api.ImageInfo](), (*Server).importImage).takes(openapi.Body{Media: openapi.Bytes}),
	}
}

// transfer makes a route that takes JSON, and answers with lines of progress and then f's
// result. A failure before the first line has a status of its own.
func transfer[In any](pattern, summary string, f func(*Server, *call, *In, progressFunc) (wire.Transfer, error)) *route {
	answer := openapi.Body{Media: eventsType, Type: reflect.TypeFor[wire.Transfer]()}
	r := raw(pattern, summary, http.StatusOK, answer, func(s *Server, c *call) error {
		var in In
		if c.r.ContentLength != 0 {
			if err := envd.ReadRequest(c.w, c.r, &in); err != nil {
				return err
			}
		}
		lines := &transferLines{w: c.w}
		last, err := f(s, c, &in, lines.report)
		if err != nil && c.w.status == 0 {
			return err
		}
		if err != nil {
			s.log.Info("a transfer failed", "route", pattern, "key", c.Name, "error", err)
			told := s.tell(c, err)
			last = wire.Transfer{Error: &wire.LateError{Status: told.Status, Failure: told.Failure, Reason: told.Reason}}
		}
		lines.send(last)
		return err
	})
	r.Request = jsonBody[In]()
	return r
}

type transferLines struct {
	w     *response
	shown api.ImageProgress
	when  time.Time
}

// report leaves out what is only a few bytes further.
func (t *transferLines) report(p api.ImageProgress) {
	if p.Layer != t.shown.Layer || p.Waiting != t.shown.Waiting || time.Since(t.when) >= progressEvery/2 {
		t.shown, t.when = p, time.Now()
		t.send(wire.Transfer{Progress: &p})
	}
}

// send fails only for a client that has left, which the request's context tells.
func (t *transferLines) send(line wire.Transfer) {
	t.w.Header().Set("Content-Type", eventsType)
	_ = json.NewEncoder(t.w).Encode(line)
	_ = http.NewResponseController(t.w).Flush()
}

func (s *Server) pullImage(c *call, in *wire.Name) (api.ImageInfo, error) {
	return s.refreshImage(c.ctx, c.caller, in.Name, nil)
}

func (s *Server) followPull(c *call, _ *none, progress progressFunc) (wire.Transfer, error) {
	info, err := s.refreshImage(c.ctx, c.caller, c.r.PathValue("name"), progress)
	return wire.Transfer{Image: &info}, err
}

func (s *Server) pushImage(c *call, in *api.PushOptions, progress progressFunc) (last wire.Transfer, err error) {
	name := c.r.PathValue("name")
	destination, err := image.NewName(cmp.Or(in.Destination, name))
	if err != nil {
		return last, err
	}
	if err := s.ceiling.checkImage(c.caller, destination); err != nil {
		return last, err
	}
	credentials, err := engine.PushLogin(*in)
	if err != nil {
		return last, err
	}
	img, end, err := s.sendImage(c.caller, name)
	if err != nil {
		return last, err
	}
	defer end()
	// A registry may take any push that comes from this host, so leave to pull is none to push.
	if !c.operator && !c.GrantsPush(destination) {
		return last, refuse(http.StatusForbidden, `the key may not push to %q; the operator grants that with "key create --push"`, destination)
	}
	r, endRequest := s.untilStop(c.r)
	defer endRequest()
	last.Digest, err = s.engine.ImageStore().Push(r.Context(), img, destination, credentials, progress)
	if errors.Is(err, image.ErrDenied) {
		err = causedBy(err, http.StatusForbidden, err.Error())
	}
	return last, err
}

// sendImage opens an image for an export or a push, and counts that until end.
func (s *Server) sendImage(who caller, name string) (img *image.Image, end func(), err error) {
	uncount, err := s.transfers.countSend(who)
	if err != nil {
		return nil, nil, err
	}
	if img, err = s.openImage(who, name); err != nil {
		uncount()
		return nil, nil, err
	}
	return img, func() {
		_ = img.Close() // it was only read
		uncount()
	}, nil
}

func (s *Server) exportImage(c *call) error {
	img, end, err := s.sendImage(c.caller, c.r.PathValue("name"))
	if err != nil {
		return err
	}
	defer end()
	r, endRequest := s.untilStop(c.r)
	defer endRequest()
	c.w.Header().Set("Content-Type", openapi.Bytes)
	err = s.engine.ImageStore().Export(r.Context(), img, c.w)
	if err != nil && c.w.status != 0 {
		s.log.Info("an export broke off", "key", c.Name, "error", err)
		panic(http.ErrAbortHandler) // so that a part is not taken for the whole
	}
	return err
}

func (s *Server) tagImage(c *call, in *wire.Name) (out api.ImageInfo, err error) {
	if err := s.engine.CheckDisk(); err != nil {
		return out, err
	}
	stored, release, err := s.reserveImage(c.ctx, c.caller, in.Name)
	if err != nil {
		return out, err
	}
	defer release()
	img, err := s.openImage(c.caller, c.r.PathValue("name"))
	if err != nil {
		return out, err
	}
	defer img.Close()
	info, err := s.engine.ImageStore().Tag(c.ctx, img, stored, img.Config)
	return c.showImage(engine.DescribeImage(info)), err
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
	held, err := s.heldImages(c.Key)
	shown := map[string]api.ImageInfo{}
	for _, found := range s.images() {
		owner, name := image.SplitOwned(found.Name)
		_, hidden := shown[name]
		pulled := owner == "" && s.shares(c.caller, held, found)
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
