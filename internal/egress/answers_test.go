package egress

import (
	"encoding/pem"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/authority"
	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

func TestWhatAGatewaySaysIsBoundedAndSafeToPrint(t *testing.T) {
	event := safeEvent(api.Event{Sandbox: "another's", Host: "\x1b[2J", Path: strings.Repeat("x", 1<<20), Secrets: make([]string, 10_000)})
	assert.Equal(t, api.Event{Host: `\x1b[2J`, Path: event.Path, Secrets: make([]string, gateway.MaxSecrets)}, event)
	assert.Len(t, event.Path, 2*policy.MaxRuleBytes)

	said := gateway.Totals{Traffic: api.Traffic{Denied: map[string]uint64{}}}
	for i := range 2 * maxRuleNames {
		said.Traffic.Denied[strconv.Itoa(i)] = 1
		said.Denials = append(said.Denials, api.Denial{What: "\n" + strconv.Itoa(i), Count: 1})
	}
	total := sum(said, said)
	assert.Len(t, total.Traffic.Denied, maxRuleNames)
	require.Len(t, total.Denials, gateway.MaxDenials)
	assert.Equal(t, api.Denial{What: `\n0`, Count: 2}, total.Denials[0])
}

func TestAGatewayGetsNoKeyAmongTheHostsRoots(t *testing.T) {
	ca, err := authority.New()
	require.NoError(t, err)
	dir := t.TempDir()
	key := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: []byte("secret")})
	require.NoError(t, os.WriteFile(dir+"/both.pem", append(key, ca.PEM()...), 0o600))
	t.Setenv("SSL_CERT_FILE", os.DevNull)
	t.Setenv("SSL_CERT_DIR", dir)
	assert.Equal(t, string(ca.PEM()), string(hostRoots()))
}
