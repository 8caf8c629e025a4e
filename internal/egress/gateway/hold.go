package gateway

import (
	"errors"
	"io"
	"net/http"
	"slices"

	"golang.org/x/sync/semaphore"

	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/internal/egress/sigv4"
)

// Limits on the bodies that are read whole before they are sent: each, and a sandbox's together.
const (
	maxBodyBytes = 32 << 20
	maxHeldBytes = 128 << 20
)

var errNoRoom = errors.New("no room for the body")

// needsBody reports whether a secret could go in the request's body, or must sign it.
func (r *Rules) needsBody(h http.Header, request request) bool {
	goesIn := func(kind placeKind) bool {
		return slices.ContainsFunc(r.secrets, func(c *secret) bool { return c.goesIn(request, kind) })
	}
	needed := goesIn(inBody) && formatOf(h) != otherBody || sigv4.NeedsBody(h) && goesIn(inSignature)
	return needed && request.decide(r.matcher).Allowed
}

// A heldBody takes what it reads from a sandbox's room, until release.
type heldBody struct {
	source io.Reader
	room   *semaphore.Weighted
	taken  int64
}

func (b *heldBody) Read(p []byte) (int, error) {
	n, err := b.source.Read(p)
	if !b.room.TryAcquire(int64(n)) {
		return 0, errNoRoom
	}
	b.taken += int64(n)
	return n, err
}

func (b *heldBody) release() { b.room.Release(b.taken) }

// readInto takes the length that the guest has declared, or -1. A denial comes with its status.
func (b *heldBody) readInto(m *message, length int64) (status int, d policy.Decision) {
	var err error
	if length <= maxBodyBytes {
		m.body, err = io.ReadAll(io.LimitReader(b, maxBodyBytes+1))
		length = int64(len(m.body))
	}
	switch {
	case length > maxBodyBytes:
		return http.StatusRequestEntityTooLarge, overLimit(maxBodyBytes>>20, "MiB in a body that a secret may go in or sign")
	case errors.Is(err, errNoRoom):
		return http.StatusTooManyRequests, overLimit(maxHeldBytes>>20, "MiB at once in bodies that a secret may go in or sign")
	case err != nil:
		return http.StatusBadRequest, refusal("the request's body is malformed or incomplete")
	}
	m.held = true
	return http.StatusOK, policy.Decision{Allowed: true}
}
