package engine

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
)

func TestAPolicyIsStoredWholeAndSharesNothing(t *testing.T) {
	const file = "allow example.com:443,8000-8099 methods=GET path=/v1 internal\nallow db.example.com:5432 passthrough\ndeny udp://192.0.2.0/24\n"
	parse := func() api.Policy {
		p, err := policy.ParseFile("file", strings.NewReader(file))
		require.NoError(t, err)
		return p
	}
	given := parse()
	assert.Equal(t, file, fmt.Sprintf("allow %v\nallow %v\ndeny %v\n", given.Allow[0], given.Allow[1], given.Deny[0]))
	compiled, err := compilePolicy(&given)
	require.NoError(t, err)
	for _, p := range []api.Policy{given, clonePolicy(compiled.stored)} {
		p.Allow[0].Methods[0], p.Allow[0].Paths[0], p.Allow[0].Ports[0].First = "POST", "/", 1
	}
	var saved settings
	require.NoError(t, json.Unmarshal(settings{Policy: compiled.stored}.encode(), &saved))
	assert.Equal(t, parse(), clonePolicy(saved.Policy))
}

func TestASecretKeepsItsPlacesWhereverItIsStored(t *testing.T) {
	hosts := []string{"example.com"}
	given := api.Policy{Secrets: []api.Secret{
		{Name: "A", Value: "a long value", Hosts: hosts, Query: []string{"key"}, Body: []string{"client_secret"}},
		{Name: "B", Value: "a long value", Hosts: hosts, AWS: "secret-key"},
	}}
	r := newRig(t, durable)
	id := r.create(func(spec *api.Spec) { spec.Policy = &given }).ID()
	r.reopen()
	adopted := r.find(id).current()
	assert.Equal(t, given.Secrets, adopted.policy.secrets)

	lost, err := compileStored(&adopted.settings)
	require.NoError(t, err)
	assert.Regexp(t, `"query":\["key"\],"body":\["client_secret"\].*"aws":"secret-key"`, string(lost.rules.Source()))
}

func TestBadNetworkSettingsAreInvalid(t *testing.T) {
	check := func(u setup.Upstream) error {
		_, err := WithDefaults(setup.Config{Upstream: u})
		return err
	}
	_, allow := policy.ParseAllow(".example.com")
	_, deny := policy.ParseDeny("example.com internal")
	_, file := policy.ParseFile("file", strings.NewReader("permit example.com"))
	_, secret := compilePolicy(&api.Policy{Secrets: []api.Secret{{Name: "TOKEN", Value: "hidden"}}})
	for i, err := range []error{
		allow, deny, file, secret,
		check(setup.Upstream{Proxy: "ftp://user:hidden@proxy.example.com"}),
		check(setup.Upstream{ProxyByName: true}),
		check(setup.Upstream{RootCAs: []byte("hidden")}),
		check(setup.Upstream{Limits: setup.TrafficLimits{Requests: -1}}),
	} {
		require.ErrorIs(t, err, api.ErrInvalid, i)
		assert.NotContains(t, err.Error(), "hidden")
	}
}

func TestAGatewayThatDiesIsReplacedWithTheLatestRulesAndTheSameAddresses(t *testing.T) {
	r := newRig(t)
	box := r.create(func(spec *api.Spec) { spec.Policy = allowing("*.example.com") })
	first, kept := r.resolves(box, "first.example.com"), r.resolves(box, "kept.example.com")
	require.False(t, r.resolves(box, "example.org").IsValid())
	require.Len(t, box.Totals().Denials, 1)

	// While none can be started, the guest has no network, and its policy can still be changed.
	r.host.Inject(func(step string) fake.Fault {
		if step == "gateway.start" {
			return fake.Refuse
		}
		return fake.None
	})
	r.host.KillGateway()
	eventually(t, "no network", func() bool { return errors.Is(second(r.vmmOf(box).Lookup("kept.example.com")), fake.ErrOffline) })
	require.NoError(t, box.SetPolicy(t.Context(), api.Policy{Allow: []api.Rule{{Host: "kept.example.com"}, {Host: "new.example.com"}}}))
	r.host.Inject(nil)

	assert.Equal(t, kept, r.resolves(box, "kept.example.com"))
	assert.NotContains(t, []netip.Addr{first, kept, {}}, r.resolves(box, "new.example.com"))
	assert.False(t, r.resolves(box, "first.example.com").IsValid())
	assert.Len(t, box.Totals().Denials, 2)
}
