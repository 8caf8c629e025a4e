package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/authority"
)

// A sandbox's settings name the gateway's authority that its running programs trust. It goes
// through the remote store along with the sandbox.

func sharedAuthority(id string) string { return "authority-" + id }

// shareAuthority comes before a sandbox is sent.
func (e *Engine) shareAuthority(ctx context.Context, id string) error {
	if id == "" {
		return nil
	}
	found, err := e.authorities.Find(id)
	if errors.Is(err, api.ErrNotFound) {
		return nil // it is another host's, which has shared it
	}
	if err != nil {
		return err
	}
	return e.shelf.Share(ctx, sharedAuthority(id), found.Stored())
}

// findAuthority returns the host's own if the sandbox names none, or one that is nowhere to be had.
func (e *Engine) findAuthority(ctx context.Context, sandbox, id string) (*authority.Authority, error) {
	if id == "" {
		return e.authorities.Own()
	}
	found, err := e.authorities.Find(id)
	if errors.Is(err, api.ErrNotFound) {
		var stored []byte
		if stored, err = e.shelf.Shared(ctx, sharedAuthority(id)); err == nil {
			found, err = e.authorities.Import(stored)
		}
	}
	if errors.Is(err, api.ErrNotFound) {
		e.log.Warn("the certificate authority that a sandbox trusts is gone, so its running programs lose HTTPS", "sandbox", sandbox)
		return e.authorities.Own()
	}
	if err != nil {
		return nil, fmt.Errorf("the certificate authority that the sandbox trusts: %w", err)
	}
	return found, nil
}
