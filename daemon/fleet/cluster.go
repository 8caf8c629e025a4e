// Package fleet is what a fleet's routers and workers share: who the workers are, how they know each
// other, what they say, and the leases by which a lost worker is told from a slow one.
//
// It trusts the cluster's API server, and whoever has the peers' key. It keeps no state of a sandbox.
package fleet

import (
	"context"
	"crypto/sha256"
	"encoding/base32"
	"errors"
	"net/netip"
	"strings"
	"time"
)

// DefaultLease is how long a worker's lease lasts.
const DefaultLease = 15 * time.Second

// Member is a worker that the cluster knows of.
type Member struct {
	Name string
	// Address is the HOST:PORT at which its peers reach it.
	Address string
	// One that is Ready takes new sandboxes. Any other only serves what it has.
	Ready, Terminating bool
}

// Lease is a worker's sign of life.
type Lease struct {
	Worker string
	// Term names an unbroken hold of it. It is empty once another worker has ended that.
	Term     string
	Duration time.Duration
	// Version changes with each write.
	Version string
}

var (
	// ErrNoLease means that the worker has none.
	ErrNoLease = errors.New("no such lease")
	// ErrConflict means that a lease has been written since it was read.
	ErrConflict = errors.New("the lease has changed")
)

// Cluster is Kubernetes, or a fake.
type Cluster interface {
	// FollowMembers reports all the workers, and again after each change, until ctx ends.
	FollowMembers(ctx context.Context, report func([]Member))
	// FollowAddresses does the same with the addresses of the nodes, the pods and the services.
	FollowAddresses(ctx context.Context, report func([]netip.Prefix))

	Lease(ctx context.Context, worker string) (Lease, error)
	Leases(ctx context.Context) ([]Lease, error)
	// PutLease makes one that has no Version, and otherwise replaces that version.
	PutLease(ctx context.Context, lease Lease) (Lease, error)
	RemoveLease(ctx context.Context, lease Lease) error

	// SetCost says how much this worker has to move. A scale-down takes the cheapest.
	SetCost(ctx context.Context, cost int) error
}

const (
	nameLength = 8
	// randomLength is that of an ID outside a fleet. A worker puts its name after it.
	randomLength = 20
	alphabet     = "abcdefghijklmnopqrstuvwxyz234567"
)

// WorkerName returns the name of the worker in a pod.
func WorkerName(podUID string) string {
	sum := sha256.Sum256([]byte(podUID))
	return base32.NewEncoding(alphabet).EncodeToString(sum[:])[:nameLength]
}

// IsID reports whether text has the form of a whole ID, in a fleet or outside one.
func IsID(text string) bool {
	return (len(text) == randomLength || len(text) == randomLength+nameLength) && strings.Trim(text, alphabet) == ""
}

// Birthplace returns the worker that made a sandbox, if one did.
func Birthplace(id string) string {
	if !IsID(id) {
		return ""
	}
	return id[randomLength:]
}

// Sleep reports whether d passed before ctx ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
