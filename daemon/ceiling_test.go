package daemon

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

var (
	team = caller{Key: keys.Key{Name: "team"}}
	// hostAddress plays a public address of the host's. No test here sends a packet.
	hostAddress = netip.MustParseAddr("11.0.0.1")
)

func isTestHost(a netip.Addr) bool { return a == hostAddress }

func ceilingOf(t require.TestingT, lines string, registries ...string) *ceiling {
	p, err := bulkhead.ParsePolicy("ceiling", strings.NewReader(strings.ReplaceAll(lines, "; ", "\n")))
	require.NoError(t, err)
	c, err := newCeiling(p, registries)
	require.NoError(t, err)
	c.isHost = isTestHost
	return c
}

func TestTheCeiling(t *testing.T) {
	for top, rules := range map[string]struct{ within, beyond []string }{
		"": {nil, []string{"example.com", "public"}},
		"allow *.example.com": {
			[]string{"a.example.com", "*.a.example.com", "A.Example.com:443/x methods=GET"},
			[]string{"example.com", "badexample.com", "a.example.com:22", "a.example.com internal", "a.example.com passthrough", "*.com", "public"},
		},
		"allow example.com/a methods=GET": {
			[]string{"example.com/a/b methods=GET"},
			[]string{"example.com methods=GET", "example.com/ab methods=GET", "example.com/a", "example.com/a methods=GET,PUT"},
		},
		"allow public": {
			[]string{"public:443", "example.com:22 passthrough", "11.0.0.2", "udp://11.1.0.0/16:53"},
			[]string{"intranet", "example.com internal", "10.0.0.1", "10.0.0.0/8", "127.0.0.1", "169.254.169.254", hostAddress.String()},
		},
		"allow public; deny example.org": {[]string{"example.com"}, []string{"11.0.0.2", "0.0.0.0/0", "example.com passthrough"}},
		"allow tcp://169.254.0.0/16:80":  {[]string{"tcp://169.254.1.0/24:80"}, []string{"tcp://169.254.169.254:80", "169.254.1.1:80", "tcp://169.254.1.1"}},
	} {
		c := ceilingOf(t, top)
		for _, rule := range rules.within {
			p, err := c.policy(team, wire.Policy{Allow: []string{rule}})
			require.NoError(t, err, "%s under %s", rule, top)
			assert.Equal(t, c.text.Deny, wire.Rules(p).Deny)
		}
		for _, rule := range rules.beyond {
			_, err := c.policy(team, wire.Policy{Allow: []string{rule}})
			assert.ErrorContains(t, err, "beyond", "%s under %s", rule, top)
			_, err = c.policy(theOperator, wire.Policy{Allow: []string{rule}})
			assert.NoError(t, err)
		}
	}
}

// The matcher that the gateway uses is the judge.
func TestWhatTheCeilingAcceptsAllowsNothingMore(t *testing.T) {
	one := func(t *rapid.T, from ...string) string { return rapid.SampledFrom(from).Draw(t, "") }
	rule := rapid.Custom(func(t *rapid.T) string {
		return one(t, "public", "*.example.com", "a.example.com", "0.0.0.0/0", "10.0.0.0/8", "10.0.0.1", "11.0.0.0/8", "11.0.0.1") +
			one(t, "", "", ":443", ":22") + one(t, "", "", "", " methods=GET", " path=/a", " internal", " passthrough")
	}).Filter(func(text string) bool {
		_, err := policy.ParseAllow(text)
		return err == nil
	})
	compile := func(text wire.Policy) (*policy.Matcher, error) {
		allow, _ := wire.ParseEach(text.Allow, policy.ParseAllow)
		deny, _ := wire.ParseEach(text.Deny, policy.ParseDeny)
		return policy.Compile(policy.Policy{Allow: allow, Deny: deny})
	}
	rapid.Check(t, func(t *rapid.T) {
		c := ceilingOf(t, "allow "+rule.Draw(t, "top")+one(t, "", "; deny b.example.com", "; deny 11.0.0.2"))
		top, err := compile(c.text)
		require.NoError(t, err)
		for range 30 {
			p, err := c.policy(team, wire.Policy{Allow: []string{rule.Draw(t, "asked")}})
			if err != nil {
				continue
			}
			got, err := compile(wire.Rules(p))
			require.NoError(t, err)
			for _, port := range []uint16{22, 80, 443} {
				for _, address := range []string{"10.0.0.1", "11.0.0.1", "11.0.0.2", "12.0.0.1"} {
					to := policy.Classify(netip.AddrPortFrom(netip.MustParseAddr(address), port), isTestHost)
					require.False(t, got.Address("tcp", to).Allowed && !top.Address("tcp", to).Allowed, "%v", to)
					for _, name := range []string{"a.example.com", "b.example.com", "example.org"} {
						require.False(t, got.Resolved(name, to).Allowed && !top.Resolved(name, to).Allowed, "%s at %v", name, to)
						require.False(t, got.Request(name, port, "PUT", "/b").Allowed && !top.Request(name, port, "PUT", "/b").Allowed, name)
					}
				}
			}
		}
	})
}

func TestRegistries(t *testing.T) {
	named, unnamed := ceilingOf(t, "", "example.com:5000"), ceilingOf(t, "", DefaultRegistry)
	for image, want := range map[string][2]bool{
		"example.com:5000/app": {true, false}, "example.com/app": {}, "example.com:5000.example.org/app": {}, "localhost/app": {}, "Host/app": {},
		"python:3.13": {false, true}, "team/app": {false, true}, "example.com:5000": {false, true},
	} {
		require.Equal(t, want, [2]bool{named.allowsImage(team, image), unnamed.allowsImage(team, image)}, image)
	}
}

func TestE2BNetworkRules(t *testing.T) {
	s := &Server{ceiling: ceilingOf(t, "allow public; deny example.org")}
	translate := func(internet *bool, allow, deny string) (wire.Policy, error) {
		return s.translate(&e2bEgress{strings.Fields(allow), strings.Fields(deny)}, internet)
	}
	for _, c := range []struct {
		internet                         *bool
		allow, deny, wantAllow, wantDeny string
	}{
		{nil, "", "", "public", "example.org"},
		{new(false), "", "", "", ""},
		{nil, "example.com", allTraffic, "example.com", ""},
		{nil, "", "11.0.0.0/8", "public", "11.0.0.0/8 example.org"},
		{nil, allTraffic, allTraffic, "public", "example.org"},
	} {
		p, err := translate(c.internet, c.allow, c.deny)
		require.NoError(t, err)
		require.Equal(t, [2]string{c.wantAllow, c.wantDeny}, [2]string{strings.Join(p.Allow, " "), strings.Join(p.Deny, " ")})
	}
	_, err := translate(nil, "11.0.0.2", "11.0.0.0/8")
	require.ErrorContains(t, err, "overlaps")
	s.ceiling = ceilingOf(t, "")
	p, err := translate(new(true), "", "")
	require.NoError(t, err)
	require.Empty(t, p.Allow)
	_, err = translate(nil, allTraffic, "")
	require.ErrorContains(t, err, "the operator allows none")
}
