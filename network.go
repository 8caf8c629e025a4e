package bulkhead

import (
	"context"
	"io"

	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

// ParseAllow reads an allow rule:
//
//	[SCHEME://]HOST[:PORTS][/PATH] [methods=M,M] [path=/P]... [internal] [passthrough]
//
// SCHEME is http or https, which imply their port, or tcp or udp. PORTS is a list
// such as 443,8000-8099, or * for all. A rule that could mean two things is
// [ErrInvalid].
func ParseAllow(text string) (Rule, error) { return policy.ParseAllow(text) }

// ParseDeny reads a deny rule. It differs from [ParseAllow] in that a URL's scheme
// implies no port: a denied site is denied on all of them.
func ParseDeny(text string) (Rule, error) { return policy.ParseDeny(text) }

// ParsePolicy reads a file of up to 8 MiB, whose lines are "allow RULE", "deny RULE"
// and comments after #. An error gives name and the line.
func ParsePolicy(name string, r io.Reader) (Policy, error) { return policy.ParseFile(name, r) }

// Placeholder returns what a guest holds for the secret of that name.
func Placeholder(name string) string { return gateway.Placeholder(name) }

// Policy returns the sandbox's rules, without its secrets, or nil if it has no network.
func (s *Sandbox) Policy() *Policy { return s.inner().Policy() }

// SetPolicy replaces the policy and the secrets of a sandbox that was created
// with one. If it returns nil they are in force, and the connections that they
// revoke have been cut. Otherwise the old ones still are.
func (s *Sandbox) SetPolicy(ctx context.Context, p Policy) error { return s.inner().SetPolicy(ctx, p) }

// Denials returns the first 256 distinct things that the policy denied since the
// sandbox was created, resumed from suspension or rolled back. It works after Close.
func (s *Sandbox) Denials() []Denial { return s.inner().Totals().Denials }

// Traffic returns the network's totals, over the same time as [Sandbox.Denials].
func (s *Sandbox) Traffic() Traffic { return s.inner().Totals().Traffic }
