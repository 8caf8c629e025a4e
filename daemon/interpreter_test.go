package daemon

import (
	"bufio"
	"encoding/base64"
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
)

func (f *fixture) createAsSDK(key, body string) (access e2bAccess) {
	status, reply := f.call(key, "POST /sandboxes", body)
	require.Equal(f.t, http.StatusCreated, status, reply)
	require.NoError(f.t, json.Unmarshal([]byte(reply), &access))
	return access
}

func TestTheInterpretersPortIsNeverPublic(t *testing.T) {
	f := newFixture(t)
	key := f.key("owner", keys.DefaultQuota)
	box, other := f.createAsSDK(key, `{"templateID":"base"}`), f.createAsSDK(key, `{"templateID":"base"}`)
	visit := func(key, port string, header ...string) int {
		status, _ := f.call(key, "POST /execute", "", append(header, headerSandbox, box.ID, headerPort, port)...)
		return status
	}

	require.Equal(t, http.StatusOK, visit("", "80"))
	for _, port := range []string{"49999", "049999"} {
		assert.Equal(t, http.StatusForbidden, visit("", port))
		assert.Equal(t, http.StatusForbidden, visit("", port, headerToken, other.Token, headerPortToken, other.PortToken))
		assert.Equal(t, http.StatusOK, visit("", port, headerToken, box.Token))
		assert.Equal(t, http.StatusOK, visit("", port, headerPortToken, box.PortToken))
		assert.Equal(t, http.StatusOK, visit(key, port))
	}
	assert.Equal(t, http.StatusForbidden, visit(f.key("stranger", keys.DefaultQuota), "49999"))
}

func TestOnlyTheInterpreterIsToldTheSandboxsVariables(t *testing.T) {
	f := newFixture(t)
	key, long := f.key("owner", keys.DefaultQuota), strings.Repeat("x", 100<<10)
	box := f.createAsSDK(key, `{"templateID":"base","envVars":{"LINES":"a\r\nb","LONG":"`+long+`"}}`)
	received := func(port string, header ...string) []string {
		status, reply := f.call(key, "GET /contexts", "", append(header, headerSandbox, box.ID, headerPort, port)...)
		require.Equal(t, http.StatusOK, status, reply)
		_, head, _ := strings.Cut(reply, "\n")
		request, err := http.ReadRequest(bufio.NewReader(strings.NewReader(head)))
		require.NoError(t, err)
		return request.Header.Values(headerEnvironment)
	}

	assert.Empty(t, received("80"))
	lines := received("49999", headerEnvironment, "from the client")
	for _, line := range lines {
		assert.Less(t, len(line), 64<<10)
	}
	decoded, err := base64.StdEncoding.DecodeString(strings.Join(lines, ""))
	require.NoError(t, err)
	assert.Subset(t, strings.Split(string(decoded), "\x00"), []string{"LINES=a\r\nb", "LONG=" + long, "E2B_SANDBOX_ID=" + box.ID})
}
