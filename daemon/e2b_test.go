package daemon

import (
	"encoding/json"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
)

// e2bCall makes a call that must succeed, and decodes any reply.
func e2bCall[Out any](f *fixture, key, line, body string) (out Out) {
	f.t.Helper()
	status, reply := f.call(key, line, body)
	require.Less(f.t, status, http.StatusMultipleChoices, reply)
	if reply != "" {
		require.NoError(f.t, json.Unmarshal([]byte(reply), &out))
	}
	return out
}

func TestTheInternetIsWhateverTheCeilingAllows(t *testing.T) {
	f := newFixture(t, func(c *Config) { c.Ceiling = api.Policy{} })
	key := f.key("a", keys.DefaultQuota)
	box := e2bCall[e2bAccess](f, key, "POST /sandboxes", `{"templateID":"base","allow_internet_access":true,"secure":true,"autoPause":false}`)
	require.Nil(t, f.lookup(box.ID).Policy())
	e2bCall[none](f, key, "PUT /sandboxes/"+box.ID+"/network", `{"allow_internet_access":true}`)
	for _, rule := range []string{"example.com", allTraffic} {
		status, reply := f.call(key, "POST /sandboxes", `{"allow_internet_access":true,"network":{"allowOut":["`+rule+`"]}}`)
		require.Equal(t, http.StatusForbidden, status, reply)
	}
}

func TestAPortSeesTheMaskAsItsHost(t *testing.T) {
	f := newFixture(t)
	key := f.key("a", keys.DefaultQuota)
	box := e2bCall[e2bAccess](f, key, "POST /v2/sandboxes", `{"network":{"maskRequestHost":"inner.example.com:${PORT}"}}`)
	f.restart()
	_, head := f.call("", "GET /", "", headerSandbox, box.ID, headerPort, "80")
	require.Contains(t, head, "\nHost: inner.example.com:80\r\n")
	require.Contains(t, head, "X-Forwarded-Host: example.com\r\n")
	require.Equal(t, "inner.example.com:${PORT}", e2bCall[e2bSandbox](f, key, "GET /sandboxes/"+box.ID, "").Network.HostMask)
	for _, mask := range []string{`a\r\nB: c`, "a/b", "me@a", "ü.example.com", "a:port", strings.Repeat("a", maxHostMask+1)} {
		status, _ := f.call(key, "POST /v2/sandboxes", `{"network":{"maskRequestHost":"`+mask+`"}}`)
		require.Equal(t, http.StatusBadRequest, status, mask)
	}
}

func TestAPauseOrAConnectWithoutMemoryBootsAfresh(t *testing.T) {
	f := newFixture(t)
	key := f.key("a", keys.DefaultQuota)
	box := e2bCall[e2bAccess](f, key, "POST /v2/sandboxes", `{"autoPause":true,"autoPauseMemory":false}`)
	one, b := "/sandboxes/"+box.ID, f.lookup(box.ID)
	for _, c := range []struct{ pause, body, connect, mode, memory string }{
		{"/pause", `{"memory":false}`, "", "filesystem", ""},
		{"/pause", "", "", "full", "value"},
		{"/pause", "", `{"memory":false}`, "full", ""},
		{"/timeout", `{"timeout":0}`, "", "filesystem", ""},
	} {
		require.NoError(t, b.library.Command(t.Context(), "set", "value").Run())
		e2bCall[none](f, key, "POST "+one+c.pause, c.body)
		f.await("the pause", func() bool { return b.e2bState() == e2bPaused })
		require.Equal(t, c.mode, e2bCall[e2bSandbox](f, key, "GET "+one, "").PauseMode)
		require.Equal(t, box.Token, e2bCall[e2bAccess](f, key, "POST "+one+"/connect", c.connect).Token)
		kept, err := b.library.Command(t.Context(), "get").Output()
		require.NoError(t, err)
		require.Equal(t, []string{c.memory, "value"}, strings.Split(string(kept), "\n")[:2])
	}
	status, _ := f.call(key, "POST /v2/sandboxes", `{"autoPause":true,"autoPauseMemory":false,"autoResume":{"enabled":true}}`)
	require.Equal(t, http.StatusBadRequest, status)
}

func TestASandboxsLogHasItsLifeAndItsCalls(t *testing.T) {
	f := newFixture(t)
	key := f.key("a", keys.DefaultQuota)
	box := e2bCall[e2bAccess](f, key, "POST /v2/sandboxes", "")
	status, reply := f.call(key, "GET /files?path=/a%1Bb", "", headerSandbox, box.ID)
	require.NotEqual(t, http.StatusOK, status, reply)
	entries := e2bCall[e2bLogs](f, key, "GET /v2/sandboxes/"+box.ID+"/logs", "").Entries
	require.Equal(t, []string{"Sandbox created", "File read"}, convert(entries, func(e envd.LogEntry) string { return e.Message }))
	require.Equal(t, []string{"warn", `/a\x1bb`}, []string{entries[1].Level, entries[1].Fields["path"]})
	lines := e2bCall[e2bLogLines](f, key, "GET /sandboxes/"+box.ID+"/logs?limit=1", "").Lines
	require.Len(t, lines, 1)
	require.JSONEq(t, `{"level":"info","logger":"sandbox","message":"Sandbox created"}`, lines[0].Line)

	log := &f.lookup(box.ID).guest.Log
	for i := range envd.MaxLogEntries {
		log.Add("test", strconv.Itoa(i), nil, nil)
	}
	require.Len(t, log.Entries(), envd.MaxLogEntries)
	require.Equal(t, "0", log.Entries()[0].Message)
}

func TestLogsAreSelected(t *testing.T) {
	for text, want := range map[string]string{
		"": "a b ab", "cursor=2": "b ab", "limit=1": "a", "limit=0": "", "level=warn": "b", "search=a": "a ab",
		"direction=backward": "ab b a", "direction=backward&cursor=2&limit=1": "b",
		"level=loud": "refused", "limit=-1": "refused", "cursor=x": "refused", "direction=up": "refused",
	} {
		query, err := url.ParseQuery(text)
		require.NoError(t, err)
		selected, err := selectLog([]envd.LogEntry{
			{Time: time.UnixMilli(1), Level: "info", Message: "a"},
			{Time: time.UnixMilli(2), Level: "warn", Message: "b"},
			{Time: time.UnixMilli(3), Level: "info", Message: "ab"},
		}, query, "cursor")
		got := strings.Join(convert(selected, func(e envd.LogEntry) string { return e.Message }), " ")
		if err != nil {
			got = "refused"
		}
		require.Equal(t, want, got, text)
	}
}

func TestAnExpiredSignatureIsRefusedInEnvdsWords(t *testing.T) {
	status, reply := newFixture(t).call("", "GET /files?path=a&signature=v1_x&signature_expiration=1", "")
	require.Equal(t, http.StatusUnauthorized, status)
	require.JSONEq(t, `{"code":401,"message":"signature is already expired"}`, reply)
}
