package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
)

var guestPort = strconv.Itoa(envd.Port)

func (s *Server) addressee(r *http.Request) (id, port string) {
	return fleet.Addressee(r, s.config.Domain)
}

// gone is E2B's answer for a sandbox that is not running.
func gone(why error) error { return causedBy(why, http.StatusBadGateway, envd.Gone(why.Error())) }

// searchForStranger is search, with a limit on how often the stores are asked.
func (s *Server) searchForStranger(ctx context.Context, id string) (b *sandbox, err error) {
	b = s.lookup(id)
	// In a fleet, one that is stored may be running elsewhere by now.
	switch doubted := b == nil || s.worker != nil && (b.IsRemote() || b.IsFenced()); {
	case doubted && s.searches.Allow():
		b, err = s.search(ctx, id)
	case doubted && s.worker != nil:
		return nil, errAskAnother
	}
	switch {
	case errors.As(err, new(removed)), err == nil && b == nil:
		err = gone(missing("sandbox", id))
	case errors.Is(err, api.ErrLost):
		err = gone(err)
	}
	return b, err
}

// identifyForGuest lets in the sandbox's owner, the holder of its token, or a signed URL.
func (s *Server) identifyForGuest(c *call) (err error) {
	id, _ := s.addressee(c.r)
	token, signature := c.r.Header.Get(headerToken), c.r.URL.Query().Has("signature")
	if token == "" && !signature {
		if c.caller, err = s.identify(c.r); err == nil {
			c.box, err = s.find(c, id)
		}
		if err != nil && s.describeError(err).Status == http.StatusNotFound {
			return gone(err)
		}
		return err
	}
	if token == "" && hasExpired(c.r.URL.Query()) {
		return errExpired
	}
	var candidates []*sandbox
	if id != "" {
		b, err := s.searchForStranger(c.ctx, id)
		if err != nil {
			return err
		}
		candidates = append(candidates, b)
	} else if signature && s.searches.Allow() {
		candidates = s.all() // with E2B_SANDBOX_URL, only the signature says which is meant
	}
	owners := map[string]caller{} // a stranger stands for one whose key has gone
	for _, b := range candidates {
		if _, read := owners[b.owner]; !read {
			owners[b.owner], _ = s.ownerOf(b)
		}
		if want := b.token(forGuest, owners[b.owner]); matches(token, want) || signed(c.r, want) {
			if token == "" {
				c.r.Header.Del("Authorization") // it names a user, and is not signed
			}
			c.box, c.caller = b, owners[b.owner]
			return nil
		}
	}
	return errStranger
}

// wake is Use, for a call that needs a running guest or, if it is patient, a paused one.
func (s *Server) wake(c *call, patient bool) (end func(), err error) {
	end, err = c.box.Use(c.ctx)
	if err != nil {
		if status := s.describeError(err).Status; status == http.StatusConflict || status == http.StatusNotFound {
			err = gone(err)
		}
		return nil, err
	}
	state := c.box.State()
	if state == api.Running || state == api.Paused && patient {
		return end, nil
	}
	end()
	return nil, gone(fmt.Errorf("sandbox %s is %s: %w", c.box.ID(), state, cmp.Or(c.box.Err(), api.ErrState)))
}

func (s *Server) serveGuest(c *call, route envd.Route) error {
	r, end := s.untilStop(c.r)
	defer end()
	if route.WaitsOutPause() {
		if err := c.box.Await(r.Context(), func(state api.State) bool { return state != api.Paused }); err != nil {
			return err
		}
	}
	done, err := s.wake(c, route.WaitsOutPause())
	if err != nil {
		return err
	}
	defer done()
	return route.Serve(c.box.guest, c.w, r)
}

// guestHealth wakes nothing, and does not count as use.
func (s *Server) guestHealth(c *call) error {
	if c.box.e2bState() != e2bRunning {
		return gone(errors.New("it is " + string(c.box.State())))
	}
	c.w.WriteHeader(http.StatusNoContent)
	return nil
}
