package cli

import (
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

func policyFromFlags(t *testing.T, args ...string) (*bulkhead.Policy, error) {
	var f NetworkFlags
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	f.register(flags)
	require.NoError(t, flags.Parse(args))
	return f.Policy()
}

func TestNetworkFlagsAddUp(t *testing.T) {
	t.Chdir(t.TempDir())
	t.Setenv("A", "from the environment")
	t.Setenv("B", "unused")
	for name, text := range map[string]string{"one": "deny a.example.com", "two": "allow *.example.com", "b:1": "\ufefffrom a file"} {
		require.NoError(t, os.WriteFile(name, []byte(text), 0o600))
	}
	p, err := policyFromFlags(t)
	require.NoError(t, err)
	assert.Nil(t, p)
	p, err = policyFromFlags(t, "--policy=one", "--policy=two", "--deny=https://b.example.com", "--allow=example.org",
		"--secret=A@example.org/@scope methods=GET,POST aws=Key-ID", "--secret=A@c.example.com aws=key-id", "--secret=B@example.org header=X-Key query=key Body=a,b.c expires=1h", "--secret-file=B:b:1")
	require.NoError(t, err)
	assert.Equal(t, "[*.example.com example.org] [a.example.com b.example.com]", fmt.Sprint(p.Allow, p.Deny))
	assert.WithinDuration(t, time.Now().Add(time.Hour), p.Secrets[1].Expires, 30*time.Minute)
	assert.Equal(t, []bulkhead.Secret{
		{Name: "A", Value: "from the environment", Hosts: []string{"example.org/@scope methods=GET,POST", "c.example.com"}, AWS: "key-id"},
		{Name: "B", Value: "from a file", Hosts: []string{"example.org"}, Headers: []string{"X-Key"}, Query: []string{"key"}, Body: []string{"a", "b.c"}, Expires: p.Secrets[1].Expires},
	}, p.Secrets)
	assert.NoError(t, checkSecretsStayOut(&bulkhead.Spec{Policy: p, Env: []string{"AB=x"}}))
	assert.Error(t, checkSecretsStayOut(&bulkhead.Spec{Policy: p, Env: passEnv([]string{"A"})}))
}

func TestBadNetworkFlagsAreRefusedWithoutASecretsValue(t *testing.T) {
	t.Setenv("A", "hidden")
	t.Setenv("EMPTY", "")
	for args, want := range map[string]string{
		"--policy=":                        "no such file",
		"--deny=":                          "empty",
		"--secret=A=hidden":                "never from the command line",
		"--secret=A=hidden@example.com":    "never from the command line",
		"--secret=A@example.com":           "opens no host",
		"--secret=EMPTY@example.com":       "not set",
		"--secret=A@example.com expires=0": "duration",
		"--secret=A@example.com aws":       "secret-key",
		"--secret=A@example.com|--secret=A@example.org body=x":   "the same",
		"--secret-file=hidden":                                   "NAME:FILE",
		"--secret=A@example.com|--secret-file=A:/dev/null":       "empty",
		"--secret=A@example.com|--secret-file=A:/dev/zero":       "longer",
		"--secret=A@example.com|--secret=A@example.org header=X": "the same",
	} {
		_, err := policyFromFlags(t, strings.Split(args, "|")...)
		require.ErrorContains(t, err, want, args)
		assert.NotContains(t, err.Error(), "hidden")
	}
}

func TestAnAuditLogThatCannotBeWrittenIsAnError(t *testing.T) {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	RegisterAuditFlag(flags)
	require.NoError(t, flags.Parse([]string{"--audit=/dev/full"}))
	var events func(bulkhead.Event)
	var log strings.Builder
	finish, err := OpenAudit(flags, &events, slog.New(slog.NewTextHandler(&log, nil)))
	require.NoError(t, err)
	events(bulkhead.Event{})
	events(bulkhead.Event{})
	assert.Equal(t, 1, strings.Count(log.String(), "is losing events"), "at once, and once")
	assert.ErrorContains(t, finish(), "incomplete")
}

func FuzzSecretBinding(f *testing.F) {
	f.Add("TOKEN@https://example.com/@a methods=GET header=A,B expires=5m")
	f.Add("TOKEN=x@example.com")
	f.Fuzz(func(t *testing.T, text string) {
		if s, err := parseBinding(text, time.Unix(0, 0)); err == nil {
			require.True(t, strings.HasPrefix(text, s.Name+"@"))
			require.Empty(t, s.Value)
			require.Len(t, s.Hosts, 1)
		}
	})
}
