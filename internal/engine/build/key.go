package build

import (
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/bulkhead-vm/bulkhead/api"
)

// keyVersion changes when the same step would give another layer than before.
const keyVersion = 1

// key describes a step, in a way that no two can be taken for each other.
type key []byte

// add takes values that hold no pointers.
func (k key) add(values ...any) key {
	k = slices.Clip(k)
	for _, v := range values {
		k = fmt.Appendf(k, "%#v\n", v)
	}
	return k
}

func (k key) addList(list []string) key { return k.add(fmt.Sprintf("%q", list)) }

// addPolicy keeps what was fetched under one policy from a build under another. It has no secret's
// value or expiry, so that a new token repeats no step.
func (k key) addPolicy(p *api.Policy) key {
	if p == nil {
		return k.add("offline")
	}
	for _, rules := range [][]api.Rule{p.Allow, p.Deny} {
		k = k.add(len(rules))
		for _, r := range rules {
			k = k.add(r.Host, r.Protocol, r.Internal, r.PassThrough, fmt.Sprint(r.Ports)).addList(r.Methods).addList(r.Paths)
		}
	}
	k = k.add(len(p.Secrets))
	for _, s := range p.Secrets {
		k = k.add(s.Name, s.AWS, s.Unscrubbed).addList(s.Hosts).addList(s.Headers).addList(s.Query).addList(s.Body)
	}
	return k
}

func (k key) sum() string { return fmt.Sprintf("%x", sha256.Sum256(k.add(keyVersion))) }
