package policy

import (
	"net/netip"
	"net/url"
	gopath "path"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/bulkhead-vm/bulkhead/internal/egress/hostroute"
)

func compile(t require.TestingT, lines ...string) *Matcher {
	p, err := ParseFile("test", strings.NewReader(strings.Join(lines, "\n")))
	require.NoError(t, err)
	m, err := Compile(p)
	require.NoError(t, err)
	return m
}

const hostAddr = "11.0.0.99"

// at classifies an address, and sends nothing to it.
func at(addr string, port uint16) Destination {
	return Classify(netip.AddrPortFrom(netip.MustParseAddr(addr), port), func(a netip.Addr) bool { return a.String() == hostAddr })
}

var classes = map[Class][]string{
	ClassPublic:    {"11.0.0.1", "172.32.0.0", "100.128.0.0", "2600::1", "::ffff:11.0.0.1", "64:ff9b::b00:1"},
	ClassHost:      {hostAddr, "::ffff:" + hostAddr, "64:ff9b::" + hostAddr},
	ClassLoopback:  {"127.0.0.1", "127.255.0.9", "::1", "::ffff:127.0.0.1", "64:ff9b::7f00:1"},
	ClassLinkLocal: {"169.254.0.1", "fe80::1", "fe80::1%eth0"},
	ClassMetadata:  {"169.254.169.254", "::ffff:a9fe:a9fe", "100.100.100.200", "168.63.129.16", "fd00:ec2::254"},
	ClassPrivate:   {"10.0.0.0", "172.31.255.255", "192.168.1.1", "fd12::1", "::ffff:10.0.0.1"},
	ClassShared:    {"100.64.0.1"},
	ClassMulticast: {"224.0.0.1", "ff02::1"},
	ClassReserved:  {"0.0.0.0", "0.1.2.3", "::", "255.255.255.255", "198.19.0.2", "44.128.0.1", "::127.0.0.1", "2002:7f00:1::", "2001::1", "64:ff9b:1::1", "fec0::1"},
}

func TestOnlyPublicAddressesAreOpenInAnySpelling(t *testing.T) {
	broad := compile(t, "allow public", "allow 0.0.0.0/0", "allow example.com")
	internal := compile(t, "allow example.com internal")
	for class, addrs := range classes {
		for _, addr := range addrs {
			dst := at(addr, 443)
			assert.Equal(t, class, dst.Class(), addr)
			assert.Equal(t, class == ClassPublic, broad.Resolved("example.com", dst).Allowed, addr)
			assert.Equal(t, class == ClassPublic && dst.addr.Is4(), broad.Address("tcp", dst).Allowed, addr)
			assert.Equal(t, class == ClassPublic || class == ClassPrivate || class == ClassShared, internal.Resolved("example.com", dst).Allowed, addr)
			assert.False(t, internal.Address("tcp", dst).Allowed, addr)
		}
	}
	assert.Equal(t, ClassReserved, Classify(netip.AddrPort{}, hostroute.IsHost).Class())
}

func TestARuleOpensAClosedRangeOnlyByNamingIt(t *testing.T) {
	m := compile(t, "allow tcp://10.1.0.0/16:80", "allow 192.0.0.0/2", "allow 169.254.0.0/16", "allow 11.0.0.0/8", "deny 10.1.2.0/24")
	assert.True(t, m.Address("tcp", at("10.1.0.1", 80)).Allowed)
	assert.False(t, m.Address("udp", at("10.1.0.1", 80)).Allowed)
	assert.Equal(t, "--allow tcp://10.1.0.1:81", m.Address("tcp", at("10.1.0.1", 81)).Flag)
	assert.Equal(t, "deny 10.1.2.0/24", m.Address("tcp", at("10.1.2.1", 80)).Rule)
	assert.False(t, m.Address("tcp", at("192.168.0.1", 80)).Allowed)
	assert.False(t, m.Address("tcp", at(hostAddr, 80)).Allowed)
	assert.True(t, compile(t, "allow "+hostAddr).Address("tcp", at(hostAddr, 80)).Allowed)
	metadata := m.Address("tcp", at("169.254.169.254", 80))
	assert.False(t, metadata.Allowed)
	assert.Empty(t, metadata.Flag)
}

func TestNamesWildcardsAndDenyRules(t *testing.T) {
	m := compile(t, "allow *.example.com", "allow example.org:8443", "allow a.bad.example.com", "deny *.bad.example.com", "deny tls.example.com:80")
	for name, want := range map[string]bool{
		"a.example.com": true, "a.b.example.com": true, "bad.example.com": true, "example.org": true, "tls.example.com": true,
		"example.com": false, "aexample.com": false, "a.example.com.example.net": false, "a.example.org": false, "a.bad.example.com": false,
	} {
		assert.Equal(t, want, m.Lookup(name).Allowed, name)
	}
	assert.True(t, m.Connect("example.org", 8443).Allowed)
	assert.False(t, m.Connect("example.org", 443).Allowed)
	assert.False(t, m.Connect("a.example.com", 22).Allowed)
	assert.Equal(t, Decision{Rule: "deny tls.example.com:80", Reason: "a deny rule covers it"}, m.Connect("tls.example.com", 80))
	assert.Equal(t, []PortRange{{First: 80, Last: 80}, {First: 443, Last: 443}, {First: 8443, Last: 8443}}, m.NamePorts())
	assert.Empty(t, m.Lookup("public").Flag)
}

func TestPublicLeavesNoWayAroundItsLimits(t *testing.T) {
	open := compile(t, "allow public")
	assert.True(t, open.Connect("example.com", 443).PassThrough)
	assert.True(t, open.Connect("example.com", 22).PassThrough)
	assert.False(t, open.Lookup("intranet").Allowed)
	for _, m := range []*Matcher{compile(t, "allow public methods=GET"), compile(t, "allow public", "deny example.org")} {
		assert.False(t, m.Connect("example.com", 22).PassThrough)
		assert.False(t, m.Connect("example.com", 443).PassThrough)
		assert.False(t, m.Address("tcp", at("11.0.0.1", 443)).Allowed)
	}
	assert.False(t, compile(t, "allow public", "allow wiki.example.com methods=GET internal").Request("wiki.example.com", 443, "PUT", "/").Allowed)
	assert.False(t, compile(t, "allow example.com passthrough", "deny example.com/admin").Connect("example.com", 443).PassThrough)
}

func TestPlainPublicInspectsOnlyANameWhoseOwnRuleNeedsIt(t *testing.T) {
	for other, passes := range map[string]bool{
		"allow a.example.com": true, "allow public methods=GET": true, "deny 11.0.0.0/8": true,
		"allow b.example.com methods=GET": true, "allow a.example.com:8443 methods=GET": true,
		"allow a.example.com methods=GET": false, "allow *.example.com/pub": false, "allow a.example.com internal": false,
		"deny a.example.com/admin": false,
	} {
		for _, m := range []*Matcher{compile(t, "allow public", other), compile(t, other, "allow public")} {
			assert.Equal(t, passes, m.Connect("a.example.com", 443).PassThrough, other)
		}
	}
	assert.False(t, compile(t, "allow public:22", "allow a.example.com").Connect("a.example.com", 443).PassThrough)
}

func TestARuleCoversAnNpmScope(t *testing.T) {
	m := compile(t, "allow example.com/@acme", "allow example.com/npm/@one/lib", "allow example.com/plain", "deny example.com/@acme/private")
	for path, want := range map[string]bool{
		"/@acme%2flib": true, "/%40acme%2FLib.js": true, "/@acme%2flib/1.0.0": true, "/@acme/lib/-/lib-1.tgz": true, "/npm/@one%2flib": true,
		"/@acme-evil%2flib": false, "/@other%2flib": false, "/npm/@one%2fother": false, "/npm%2f@one%2flib": false, "/plain%2flib": false,
		"/@acme%2f": false, "/@acme%2f..": false, "/@acme%2f..%2f@other%2flib": false, "/@acme%2fa%2fb": false, "/@acme%252flib": false, "/@acme%2fa%5cb": false,
		"/@acme%2fprivate": false, "/@acme%2FPRIVATE/1": false, "/@acme/private/-/private-1.tgz": false,
	} {
		assert.Equal(t, want, m.Request("example.com", 443, "GET", path).Allowed, path)
	}
}

var paths = map[string]bool{
	"/pub": true, "/pub/": true, "/pub/a%2Fb": true, "/%70ub/a": true, "/pub/keystone": true, "/pub/a..b": true, "/pub/a|b": true,
	"/": false, "/public": false, "/PUB": false, "/pub%2Fa": false, "*": false, "/pub/%zz": false, "/pub/%00": false,
	"/pub/../a": false, "/pub/%2e%2E/a": false, "/pub/..%2fa": false, "/pub/%252e%252e/a": false, "/pub/..;/a": false, "/pub/..%5ca": false, `/pub/..\a`: false,
	"/pub/keys": false, "/pub/KEYS/a": false, "/pub//keys": false, "/pub/%6beys": false, "/pub/keys;a": false, "/pub/keys.": false,
}

func TestPathsAreReadStrictlyToAllowAndLooselyToDeny(t *testing.T) {
	m := compile(t, "allow example.com/pub", "deny example.com/pub/keys", "deny example.com methods=DELETE")
	for path, want := range paths {
		assert.Equal(t, want, m.Request("example.com", 443, "GET", path).Allowed, path)
	}
	assert.False(t, m.Request("example.com", 443, "delete", "/pub").Allowed)
}

func FuzzRequestPath(f *testing.F) {
	for path := range paths {
		f.Add(path)
	}
	m := compile(f, "allow example.com/pub", "deny example.com/pub/keys")
	f.Fuzz(func(t *testing.T, path string) {
		if m.Request("example.com", 443, "GET", path).Allowed {
			decoded, err := url.PathUnescape(path)
			require.NoError(t, err)
			served := gopath.Clean(decoded) + "/"
			require.True(t, strings.HasPrefix(served, "/pub/") && !strings.HasPrefix(served, "/pub/keys/"), served)
		}
	})
}

func TestTheSuggestedFlagAllowsWhatWasDenied(t *testing.T) {
	const base = "allow example.com methods=GET"
	for _, ask := range []func(*Matcher) Decision{
		func(m *Matcher) Decision { return m.Lookup("example.org") },
		func(m *Matcher) Decision { return m.Connect("example.com", 8080) },
		func(m *Matcher) Decision { return m.Request("example.com", 443, "POST", "/a%20b/c/") },
		func(m *Matcher) Decision { return m.Request("example.com", 443, WebSocket, "/") },
		func(m *Matcher) Decision { return m.Address("udp", at("10.0.0.1", 53)) },
		func(m *Matcher) Decision { return m.Resolved("example.com", at(hostAddr, 443)) },
		func(m *Matcher) Decision { return m.Resolved("example.com", at("10.0.0.1", 443)) },
	} {
		d := ask(compile(t, base))
		require.False(t, d.Allowed)
		assert.True(t, ask(compile(t, base, "allow "+strings.Trim(strings.TrimPrefix(d.Flag, "--allow "), "'"))).Allowed, d.Flag)
	}
}

func TestASuggestedFlagKeepsTheRulesLimits(t *testing.T) {
	m := compile(t, "allow *.example.com methods=GET path=/pub")
	assert.Equal(t, "--allow 'a.example.com methods=GET path=/pub internal'", m.Resolved("a.example.com", at("10.0.0.1", 443)).Flag)
}

func TestTiersAgreeWithTheMatcher(t *testing.T) {
	ranges := []string{
		"0.0.0.0/0", "0.0.0.0/1", "8.0.0.0/6", "10.0.0.0/8", "10.1.0.0/16", "10.1.0.1", "11.0.0.0/8", "100.64.0.0/10", "128.0.0.0/1",
		"168.0.0.0/8", "169.254.0.0/16", "169.254.169.254", "192.0.0.0/24",
	}
	addrs := []string{"0.0.0.1", "9.0.0.1", "10.0.0.1", "10.1.0.1", "11.0.0.1", "100.100.100.200", "127.0.0.1", "168.63.129.16", "169.254.0.1", "169.254.169.254", "192.0.0.192", "192.168.0.1"}
	line := rapid.Custom(func(t *rapid.T) (line string) {
		for _, part := range [][]string{{"allow ", "allow ", "deny "}, {"", "tcp://", "udp://"}, ranges, {"", ":1", ":2-3"}} {
			line += rapid.SampledFrom(part).Draw(t, "part")
		}
		return line
	})
	rapid.Check(t, func(t *rapid.T) {
		m := compile(t, rapid.SliceOfN(rapid.OneOf(line, line, rapid.Just("allow public:1-2")), 0, 6).Draw(t, "lines")...)
		tiers := m.Tiers()
		for _, addr := range addrs {
			for port := uint16(1); port <= 4; port++ {
				for _, protocol := range []string{"tcp", "udp"} {
					dst := at(addr, port)
					i := slices.IndexFunc(tiers, func(tier Tier) bool {
						return slices.ContainsFunc(tier.Spans, func(s Span) bool {
							return s.Prefix.Contains(dst.addr) && (s.Protocol == "" || s.Protocol == protocol) && overlap(s.Ports, []PortRange{{First: port, Last: port}})
						})
					})
					require.Equal(t, m.Address(protocol, dst).Allowed, i >= 0 && tiers[i].Allow, "%s %s:%d", protocol, addr, port)
				}
			}
		}
	})
}
