package gateway

import (
	"crypto/tls"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
)

func TestPlainPublicShowsAServersOwnCertificateUntilItsNameGetsASecret(t *testing.T) {
	const file = "allow public"
	w := newWorld(t)
	requests := w.serve(greet)
	b := w.box(file)
	open := func(name string) *tls.Conn {
		c := tls.Client(b.dial(name+":443"), trusting(w.ca, name))
		require.NoError(t, c.Handshake())
		return c
	}
	const request = "GET / HTTP/1.0\r\nX-Api-Key: "
	kept, cut := open("www.example.com"), open("api.example.com")
	e := b.await(api.EventConnect, true)
	assert.Equal(t, "www.example.com: allow public", e.Host+": "+e.Rule)

	b.update(file, token)
	revoked := b.await(api.EventRevoke, false)
	assert.Equal(t, "api.example.com: the name is no longer passed through", revoked.Host+": "+revoked.Reason)
	expectCut(t, cut)
	assert.Equal(t, 200, status(t, kept, request+placeholder+"\r\n\r\n"))
	assert.Equal(t, placeholder, (<-requests).Header.Get("X-Api-Key"))

	inspected := b.dialTLS("api.example.com", "443")
	require.NoError(t, inspected.(*tls.Conn).Handshake())
	b.get("https://api.example.com", "X-Api-Key", placeholder)
	assert.Equal(t, value, (<-requests).Header.Get("X-Api-Key"))

	b.update(file)
	assert.Equal(t, 200, status(t, inspected, request+placeholder+"\r\n\r\n"), "the withdrawal cuts no idle connection")
	assert.Equal(t, placeholder, (<-requests).Header.Get("X-Api-Key"))
	open("api.example.com")
}

func TestUnderPublicASecretsHostIsInspectedOnItsOwnPortsAndTheWebs(t *testing.T) {
	p := api.Policy{Allow: []api.Rule{{Host: "public"}}, Secrets: []api.Secret{{Name: "A", Value: value, Hosts: []string{"*.example.com:8443/v1"}}}}
	for _, compile := range []func(api.Policy) (*Rules, error){Compile, CompileLost} {
		rules, err := compile(p)
		require.NoError(t, err)
		for port, passes := range map[uint16]bool{8443: false, 443: false, 80: false, 22: true} {
			assert.Equal(t, passes, rules.Connect("git.example.com", port).PassThrough, port)
			assert.True(t, rules.Connect("example.com", port).PassThrough, port)
		}
	}
}
