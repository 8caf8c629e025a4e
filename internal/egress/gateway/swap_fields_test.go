package gateway

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/egress/names"
)

const (
	formType, jsonType = "application/x-www-form-urlencoded", "application/json; charset=utf-8"

	oddValue, oddInForm, oddInJSON = `s3cret &+="\é`, `s3cret%20%26%2B%3D%22%5C%C3%A9`, `s3cret \u0026+=\"\\é`
)

var oauth = api.Secret{
	Name: "TOKEN", Value: oddValue, Hosts: []string{"api.example.com/token"},
	Query: []string{"key"}, Body: []string{"client_secret", "auth.password"},
}

// serveBodies returns the bodies that the server gets, and echoes them too.
func (w *world) serveBodies() (chan *http.Request, chan string) {
	bodies := make(chan string, 100)
	return w.serve(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		bodies <- string(body)
		w.Header().Set("Link", r.RequestURI)
		_ = json.NewEncoder(w).Encode([]string{string(body), url.QueryEscape(r.RequestURI)})
	}), bodies
}

func post(t *testing.T, c *http.Client, url, media string, body io.Reader) reply {
	r, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url, body)
	require.NoError(t, err)
	r.Header.Set("Content-Type", media)
	return exchangeWith(t, c, r)
}

func TestASecretGoesOnlyInTheFieldsThatItNames(t *testing.T) {
	// In each body, @ is a placeholder that is replaced and # is one that stays.
	cases := []struct{ url, media, body string }{
		{"https://api.example.com/token", formType, "a=%zz&&client%5Fsecret=@&text=#&key=#&client_secret=%#&client_secret=a;text=#&b"},
		{"https://api.example.com/token", jsonType, ` {"n": 1e999, "client\u005fsecret" : "@", "auth": [{"password": "@", "user": "#"}], "#": 1}`},
		{"https://api.example.com/token", "application/vnd.api+json", `{"a": {"client_secret": "#"}, "password": "#", "client_secret": ["\"#", "#a", "@"]}`},
		{"https://api.example.com/token", jsonType, `{"client_secret": "#"`},
		{"https://api.example.com/token", "text/plain", "client_secret=#"},
		{"https://api.example.com/other", formType, "client_secret=#"},
		{"https://www.example.com/token", formType, "client_secret=#"},
		{"http://api.example.com/token", formType, "client_secret=#"},
	}
	eachVersion(t, func(t *testing.T, version int) {
		w := newWorld(t)
		requests, bodies := w.serveBodies()
		b := w.box("allow *.example.com", oauth)
		client := b.client(version)
		for _, c := range cases {
			written := strings.NewReplacer("@", placeholder, "#", placeholder).Replace(c.body)
			sent := oddInJSON
			if c.media == formType {
				sent = oddInForm
			}
			want := strings.NewReplacer("@", sent, "#", placeholder).Replace(c.body)
			// The second has no known length.
			for _, body := range []io.Reader{strings.NewReader(written), io.MultiReader(strings.NewReader(written))} {
				got := post(t, client, c.url, c.media, body)
				require.Equal(t, 200, got.status, got.body)
				assert.Equal(t, want, <-bodies)
				assert.NotContains(t, got.body, "s3cret")
				r, e := <-requests, b.await(api.EventRequest, true)
				assert.Equal(t, want != written, len(e.Secrets) == 1)
				if want != written {
					assert.EqualValues(t, len(want), r.ContentLength)
					assert.Equal(t, []string{"TOKEN"}, e.Withheld)
				}
			}
		}
	})
}

func TestASecretGoesOnlyInTheParametersThatItNames(t *testing.T) {
	w := newWorld(t)
	requests, _ := w.serveBodies()
	b := w.box("allow api.example.com", oauth)
	target := "/token?a=|&key=%s&client_secret=" + placeholder
	got := b.get("https://api.example.com" + fmt.Sprintf(target, placeholder))
	assert.Equal(t, fmt.Sprintf(target, oddInForm), (<-requests).RequestURI)
	assert.Equal(t, fmt.Sprintf(target, placeholder), got.header.Get("Link"))
	assert.NotContains(t, got.body, "s3cret")
	e := b.await(api.EventRequest, true)
	assert.Equal(t, []string{"TOKEN"}, e.Secrets)
	assert.NotContains(t, fmt.Sprint(e), "s3cret")
}

func TestByDefaultNoBodyGetsASecret(t *testing.T) {
	w := newWorld(t)
	_, bodies := w.serveBodies()
	post(t, w.box("allow api.example.com", token).client(1), "https://api.example.com", formType, strings.NewReader("client_secret="+placeholder))
	assert.Equal(t, "client_secret="+placeholder, <-bodies)
}

func TestABodyThatNeedsALostSecretIsRefused(t *testing.T) {
	w := newWorld(t)
	rules, err := CompileLost(api.Policy{Allow: []api.Rule{{Host: "api.example.com"}}, Secrets: []api.Secret{oauth}})
	require.NoError(t, err)
	c := w.boxOn(w.gateway(setup.Upstream{}), rules, names.Saved{}).client(1)
	assert.Contains(t, post(t, c, "https://api.example.com/token", formType, strings.NewReader("client_secret="+placeholder)).body, "TOKEN is gone")
}

func TestHeldBodiesHaveLimits(t *testing.T) {
	w := newWorld(t)
	requests := w.serve(greet)
	b := w.box("allow api.example.com", oauth)
	head := "POST /token HTTP/1.1\r\nHost: api.example.com\r\nContent-Type: application/json\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
	assert.Equal(t, 413, status(t, b.dialTLS("api.example.com", "443"), fmt.Sprintf(head, maxBodyBytes+1)), "before any of it is sent")

	held := &heldBody{source: strings.NewReader(strings.Repeat(" ", maxBodyBytes+1)), room: b.heldBytes}
	code, _ := held.readInto(&message{}, -1)
	assert.Equal(t, 413, code)
	held.release()

	require.True(t, b.heldBytes.TryAcquire(maxHeldBytes-10))
	assert.Equal(t, 429, post(t, b.client(2), "https://api.example.com/token", jsonType, strings.NewReader(`"over ten bytes"`)).status)
	assert.Empty(t, requests)
	assert.Equal(t, 200, post(t, b.client(2), "https://api.example.com/token", jsonType, strings.NewReader(`{}`)).status)
	b.Close()
	assert.True(t, b.heldBytes.TryAcquire(10), "the room is given back")
}

func FuzzSecretInJSON(f *testing.F) {
	f.Add(`{"auth": [{"password": "` + placeholder + `"}], "client_secret": "\\` + placeholder + `"}`)
	rules := compile(f, "", oauth)
	f.Fuzz(func(t *testing.T, written string) {
		s := &swap{secrets: rules.secrets, request: request{"api.example.com", 443, true, []string{"POST"}, "/token"}}
		sent := string(s.inJSON([]byte(written)))
		require.Equal(t, json.Valid([]byte(written)), json.Valid([]byte(sent)))
		require.Equal(t, strings.ReplaceAll(written, oddInJSON, placeholder), strings.ReplaceAll(sent, oddInJSON, placeholder))
	})
}
