package gateway

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
)

const value = "s3cret/value+0123456789"

var (
	token       = api.Secret{Name: "TOKEN", Value: value, Hosts: []string{"api.example.com"}}
	placeholder = Placeholder("TOKEN")
)

func basic(password string) string {
	return "Basic " + base64.StdEncoding.EncodeToString([]byte("user:"+password))
}

func TestASecretGoesOnlyInHeadersOverTLSToItsHosts(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		w := newWorld(t)
		requests := w.serve(func(w http.ResponseWriter, r *http.Request) {
			if to := r.URL.Query().Get("to"); to != "" {
				http.Redirect(w, r, to, http.StatusTemporaryRedirect)
			}
		})
		b := w.box("allow *.example.com", token)
		c := b.client(version)
		assert.Equal(t, []string{"TOKEN=" + placeholder}, b.currentRules().Env())

		do(t, c, "GET", "https://api.example.com/"+placeholder+"?k="+placeholder, "Authorization", basic(placeholder), "X-Api-Key", "a "+placeholder+" b")
		r := <-requests
		assert.Equal(t, basic(value), r.Header.Get("Authorization"))
		assert.Equal(t, "a "+value+" b", r.Header.Get("X-Api-Key"))
		assert.Equal(t, "/"+placeholder+"?k="+placeholder, r.RequestURI)
		assert.Equal(t, []string{"TOKEN"}, b.await(api.EventRequest, true).Secrets)

		for _, elsewhere := range []string{"https://cdn.example.com/", "http://api.example.com/"} {
			do(t, c, "GET", "https://api.example.com/?to="+elsewhere, "X-Api-Key", placeholder)
			assert.Equal(t, value, (<-requests).Header.Get("X-Api-Key"))
			assert.Equal(t, placeholder, (<-requests).Header.Get("X-Api-Key"), elsewhere)
			b.await(api.EventRequest, true)
			assert.Equal(t, []string{"TOKEN"}, b.await(api.EventRequest, true).Withheld)
		}
		assert.Equal(t, 403, do(t, c, "TRACE", "https://api.example.com/", "X-Api-Key", placeholder).status)
		assert.Equal(t, 403, do(t, c, "GET", "https://api.example.com/", "X-Api-Key", strings.Repeat(placeholder, maxSwaps+1)).status)
		assert.Empty(t, requests)
	})
}

func TestASecretCanBeNarrowedToRequestsAndHeaders(t *testing.T) {
	w := newWorld(t)
	requests := w.serve(greet)
	b := w.box("allow api.example.com", api.Secret{Name: "TOKEN", Value: value + "\r\n", Hosts: []string{"https://API.example.com/v1 methods=GET"}, Headers: []string{"x-api-key"}})
	b.get("https://api.example.com/v1/a", "X-Api-Key", placeholder, "Origin", placeholder, "X-Rewrite-URL", "/v2")
	r := <-requests
	assert.Equal(t, value, r.Header.Get("X-Api-Key"))
	assert.Equal(t, placeholder, r.Header.Get("Origin"))
	assert.NotContains(t, r.Header, "X-Rewrite-Url")
	b.get("https://api.example.com/v2", "X-Api-Key", placeholder)
	assert.Equal(t, placeholder, (<-requests).Header.Get("X-Api-Key"))
	b.get("https://api.example.com/v1", "X-Api-Key", placeholder, "X-HTTP-Method-Override", "DELETE")
	assert.Equal(t, placeholder, (<-requests).Header.Get("X-Api-Key"))
}

func TestAnEchoedSecretReachesNeitherHeadersNorErrorsNorEvents(t *testing.T) {
	w := newWorld(t)
	w.serve(func(w http.ResponseWriter, r *http.Request) {
		key := r.Header.Get("X-Api-Key")
		w.Header().Set("Link", key)
		w.WriteHeader(http.StatusEarlyHints)
		w.Header().Set("Echo", r.Header.Get("Authorization"))
		w.Header().Set("Location", "https://cdn.example.com/?key="+url.QueryEscape(key))
		_, _ = responseWriter{ResponseWriter: w}.Write([]byte("body"))
		w.Header().Set(http.TrailerPrefix+"Late", key)
	})
	// This server puts the value where net/http's error will quote it.
	echoOn(tlsListener(t, w, sharedAddr+":8443", "api.example.com"), "HTTP/1.1 "+value+"\r\n")
	secret := token
	secret.Hosts = []string{"api.example.com:443,8443"}
	b := w.box("allow api.example.com:443,8443", secret)

	c := b.dialTLS("api.example.com", "443")
	say(t, c, "GET / HTTP/1.1\r\nHost: api.example.com\r\nConnection: close\r\nX-Api-Key: "+placeholder+"\r\nAuthorization: "+basic(placeholder)+"\r\n\r\n")
	wire, err := io.ReadAll(c)
	require.NoError(t, err)
	for _, want := range []string{"103 Early Hints", "Link: " + placeholder, "Echo: " + basic(placeholder), "?key=" + placeholder, "Late: " + placeholder} {
		assert.Contains(t, string(wire), want)
	}
	broken := b.get("https://api.example.com:8443", "X-Api-Key", placeholder)
	assert.Equal(t, http.StatusBadGateway, broken.status)

	everything := fmt.Sprintf("%s %s %v %v %+v %#v %v", wire, broken.body, b.names.Save(), secret, &secret, []api.Secret{secret}, b.Totals().Denials)
	for len(b.events) > 0 {
		everything += fmt.Sprint(<-b.events)
	}
	marshalled, err := json.Marshal(secret)
	require.NoError(t, err)
	assert.NotContains(t, everything+string(marshalled), "s3cret")
}

//nolint:bodyclose // stream closes it
func TestSecretsRotateExpireAndAreWithdrawn(t *testing.T) {
	const file = "allow api.example.com"
	w := newWorld(t)
	requests := w.serve(duplex)
	b := w.box(file, token)
	send, response := stream(t, b.client(2), "https://api.example.com", "X-Api-Key", placeholder)
	<-requests

	next := token
	next.Value, next.Expires = "the next value", time.Now().Add(time.Hour)
	b.update(file, next)
	b.get("https://api.example.com", "X-Api-Key", placeholder)
	assert.Equal(t, next.Value, (<-requests).Header.Get("X-Api-Key"))
	say(t, send, "one\n")
	expect(t, response.Body, "one\n")

	b.update(file)
	_, err := io.ReadAll(response.Body)
	require.Error(t, err)
	assert.Equal(t, "the secret TOKEN was withdrawn", b.await(api.EventRevoke, false).Reason)

	next.Expires = time.Now()
	b.update(file, next)
	assert.Contains(t, b.get("https://api.example.com", "X-Api-Key", placeholder).body, "the secret TOKEN has expired")
	assert.Empty(t, requests)
}

func TestBadSecretsAreRefusedWithoutShowingThem(t *testing.T) {
	hosts := token.Hosts
	for want, secrets := range map[string][]api.Secret{
		"environment variable":  {{Name: value, Value: "TOKEN", Hosts: hosts}},
		"empty":                 {{Name: "A", Hosts: hosts}},
		"line break":            {{Name: "A", Value: value + "\r\nHost: example.org", Hosts: hosts}},
		"longer":                {{Name: "A", Value: strings.Repeat(value, 1000), Hosts: hosts}},
		"no host":               {{Name: "A", Value: value}},
		`bound to "public"`:     {{Name: "A", Value: value, Hosts: []string{"public"}}},
		`bound to "192.0.2.1"`:  {{Name: "A", Value: value, Hosts: []string{"192.0.2.1"}}},
		"not passed through":    {{Name: "A", Value: value, Hosts: []string{"example.com passthrough"}}},
		"user name or password": {{Name: "A", Value: value, Hosts: []string{"https://u:s3cret@example.com"}}},
		"name of a header":      {{Name: "A", Value: value, Hosts: hosts, Headers: []string{"a b"}}},
		"too short":             {{Name: "A", Value: "s3cret", Hosts: hosts}},
		"name of a parameter":   {{Name: "A", Value: value, Hosts: hosts, Query: []string{""}}},
		"parameters and fields": {{Name: "A", Value: value, Hosts: hosts, Body: slices.Repeat([]string{"a"}, maxFields+1)}},
		"not UTF-8":             {{Name: "A", Value: value + "\xff", Hosts: hosts, Body: []string{"a"}}},
		"must be key-id":        {{Name: "A", Value: value, Hosts: hosts, AWS: value}},
		"only in signatures":    {{Name: "A", Value: value, Hosts: hosts, AWS: awsSecretKey, Headers: []string{"*"}}},
		"twice":                 {token, token},
		"the limit":             make([]api.Secret, MaxSecrets+1),
	} {
		_, err := Compile(api.Policy{Secrets: secrets})
		require.ErrorIs(t, err, ErrInvalidSecret, want)
		assert.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "s3cret")
	}
}

func FuzzSwapSecrets(f *testing.F) {
	f.Add("Bearer " + placeholder)
	f.Add(basic(placeholder + placeholder))
	f.Add(placeholderPrefix + placeholder + placeholderPrefix)
	rules := compile(f, "", token)
	f.Fuzz(func(t *testing.T, written string) {
		h := http.Header{"Authorization": {written}}
		r, m := &http.Request{Header: h}, &message{header: h}
		rules.swapSecrets(r, m, request{"example.org", 443, true, []string{"GET"}, "/"})
		require.Equal(t, written, h.Get("Authorization"))
		bound := request{"api.example.com", 443, true, []string{"GET"}, "/"}
		rules.scrubberFor(bound, rules.swapSecrets(r, m, bound).undo).header(h)
		require.NotContains(t, h.Get("Authorization"), value)
	})
}
