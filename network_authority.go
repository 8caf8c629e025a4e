package bulkhead

import (
	"context"
	"errors"
	"fmt"

	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
)

// A sandbox's settings name the gateway's authority that its running programs trust. It goes
// through the remote store along with the sandbox.

func sharedAuthority(id string) string { return "authority-" + id }

// shareAuthority comes before a sandbox is sent.
func (s *Sandbox) shareAuthority(ctx context.Context) error {
	id := s.current().Authority
	if id == "" {
		return nil
	}
	if err := s.engine.openNetworks(); err != nil {
		return err
	}
	data, err := s.engine.networks.gateway.ExportAuthority(id)
	if errors.Is(err, gateway.ErrNoAuthority) {
		return nil // it is another host's, which has shared it
	} else if err != nil {
		return err
	}
	return s.engine.shelf.Share(ctx, sharedAuthority(id), data)
}

// settleAuthority returns the ID of an authority that this host has. That is the host's own
// if the sandbox names none, or one that is nowhere to be had.
func (s *Sandbox) settleAuthority(ctx context.Context) (string, error) {
	g, id := s.engine.networks.gateway, s.current().Authority
	if id != "" {
		_, err := g.ExportAuthority(id)
		if errors.Is(err, gateway.ErrNoAuthority) {
			var data []byte
			if data, err = s.engine.shelf.Shared(ctx, sharedAuthority(id)); err == nil {
				err = g.ImportAuthority(data)
			}
		}
		if err == nil {
			return id, nil
		}
		if !errors.Is(err, ErrNotFound) {
			return "", fmt.Errorf("the certificate authority that the sandbox trusts: %w", err)
		}
		s.engine.config.Logger.Warn("the certificate authority that a sandbox trusts is gone, so its running programs lose HTTPS", "sandbox", s.id)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.settings.Authority = g.Authority()
	return s.settings.Authority, nil
}
