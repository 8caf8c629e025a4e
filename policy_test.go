package bulkhead

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

func TestAPolicyIsStoredWholeAndSharesNothing(t *testing.T) {
	const file = "allow example.com:443,8000-8099 methods=GET path=/v1 internal\nallow db.example.com:5432 passthrough\ndeny udp://192.0.2.0/24\n"
	parse := func() Policy {
		p, err := ParsePolicy("file", strings.NewReader(file))
		require.NoError(t, err)
		return p
	}
	given := parse()
	assert.Equal(t, file, fmt.Sprintf("allow %v\nallow %v\ndeny %v\n", given.Allow[0], given.Allow[1], given.Deny[0]))
	compiled, err := compilePolicy(&given)
	require.NoError(t, err)
	for _, p := range []Policy{given, policyOf(compiled.stored)} {
		p.Allow[0].Methods[0], p.Allow[0].Paths[0], p.Allow[0].Ports[0].First = "POST", "/", 1
	}
	var saved settings
	require.NoError(t, json.Unmarshal(settings{Policy: compiled.stored}.encode(), &saved))
	assert.Equal(t, parse(), policyOf(saved.Policy))
}

func TestNetworkTypesHaveEveryFieldOfTheGateways(t *testing.T) {
	fields := func(v any) (list []string) {
		for _, f := range reflect.VisibleFields(reflect.TypeOf(v)) {
			list = append(list, f.Name+" "+string(f.Tag))
		}
		return list
	}
	assert.Equal(t, fields(policy.Rule{}), fields(Rule{}))
	assert.Equal(t, fields(gateway.Event{}), fields(Event{})[1:])
}

func TestBadNetworkSettingsAreInvalid(t *testing.T) {
	_, allow := ParseAllow(".example.com")
	_, deny := ParseDeny("example.com internal")
	_, file := ParsePolicy("file", strings.NewReader("permit example.com"))
	_, secret := compilePolicy(&Policy{Secrets: []Secret{{Name: "TOKEN", Value: "hidden"}}})
	for i, err := range []error{
		allow, deny, file, secret,
		(&Upstream{Proxy: "ftp://user:hidden@proxy.example.com"}).check(),
		(&Upstream{ProxyByName: true}).check(),
		(&Upstream{RootCAs: []byte("hidden")}).check(),
		(&Upstream{Limits: TrafficLimits{Requests: -1}}).check(),
	} {
		require.ErrorIs(t, err, ErrInvalid, i)
		assert.NotContains(t, err.Error(), "hidden")
	}
}
