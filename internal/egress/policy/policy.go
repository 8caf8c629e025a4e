// Package policy says where a sandbox may connect. It reads rules as people
// type them ([ParseAllow], [ParseFile]), compiles them into an immutable
// [Matcher], and classifies addresses ([Classify]). It sends no packets.
//
// Rules come from the operator and are trusted to mean what they say; one that
// could mean two things is refused. Everything put to a Matcher comes from the
// guest or from DNS, and is hostile.
//
// Nothing is allowed by default. Allow rules add up, and a deny rule wins over
// all of them, so order never matters.
package policy

import (
	"fmt"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
)

// Limits on a policy. Anything past them is refused.
const (
	MaxRules      = 20_000  // allow and deny rules together
	MaxPortRanges = 50_000  // ports and port ranges in all rules together
	MaxRuleBytes  = 4096    // the text of one rule
	MaxFileBytes  = 8 << 20 // a policy file
)

// Public is the Host of a rule that allows the public internet: every name
// with a dot in it and every public address, on every port unless the rule
// lists some. A name passes through unless a rule of its own limits it. If the
// rule limits methods or paths, or the policy denies any name, it allows
// inspected names only, since any other way out would avoid the limit.
const Public = "public"

// WebSocket stands for a WebSocket handshake among a rule's Methods. It is not
// a GET, because it lets the guest write.
const WebSocket = "WEBSOCKET"

// ErrInvalid is wrapped by every error about a rule or a policy.
var ErrInvalid = fmt.Errorf("%w network policy", api.ErrInvalid)

type (
	// Policy is [api.Policy].
	Policy = api.Policy
	// Rule is [api.Rule].
	Rule = api.Rule
	// PortRange is [api.PortRange].
	PortRange = api.PortRange
)

// Flag returns the --allow flag for the rule, quoted for a POSIX shell. It
// returns "" if the rule is not valid, so its fields may come from the guest.
func Flag(r Rule) string {
	r, err := clean(r, false)
	if err != nil {
		return ""
	}
	text := r.String()
	if strings.Trim(text, nameBytes+":/,") != "" {
		text = "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
	}
	return "--allow " + text
}

// IsName reports whether a rule in canonical form is for a name or a wildcard,
// and not for addresses or the public internet.
func IsName(r Rule) bool {
	_, isAddress := parsePrefix(r.Host)
	return !isAddress && r.Host != Public
}
