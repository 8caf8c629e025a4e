//go:build host

package gateway

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

// BenchmarkHostOpen is what an engine pays once.
func BenchmarkHostOpen(b *testing.B) {
	c := Config{Dir: b.TempDir()}
	_, err := Open(c)
	require.NoError(b, err)
	for b.Loop() {
		_, err := Open(c)
		require.NoError(b, err)
	}
}

// BenchmarkHostPrepare is what a spare costs.
func BenchmarkHostPrepare(b *testing.B) {
	l := newLab(b)
	for b.Loop() {
		n, err := l.Prepare()
		require.NoError(b, err)
		b.Cleanup(func() { _ = n.Close() })
	}
}

// BenchmarkHostStart is what networking adds to a create that has a spare.
func BenchmarkHostStart(b *testing.B) {
	var large strings.Builder
	for i := range 5000 {
		fmt.Fprintf(&large, "allow tcp://10.%d.%d.1:443\n", i/256, i%256)
	}
	for _, c := range []struct{ name, file string }{
		{"none", ""}, {"names", "allow example.com\nallow *.example.org"}, {"public", "allow public"}, {"5000", large.String()},
	} {
		b.Run(c.name, func(b *testing.B) {
			l := newLab(b)
			p, err := policy.ParseFile(c.name, strings.NewReader(c.file))
			require.NoError(b, err)
			for b.Loop() {
				b.StopTimer()
				n, err := l.Prepare()
				require.NoError(b, err)
				b.Cleanup(func() { _ = n.Close() })
				b.StartTimer()
				rules, err := Compile(p, nil)
				require.NoError(b, err)
				require.NoError(b, n.Start(Options{Rules: rules}))
			}
		})
	}
}

// BenchmarkHostTraffic counts the client, the server and the stand-in for the VMM too.
func BenchmarkHostTraffic(b *testing.B) {
	const size = 8 << 20
	l := newLab(b)
	large := make([]byte, size)
	l.serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/large" {
			_, _ = w.Write(large)
		}
	}))
	g := l.guest(Options{Rules: compile(b, "allow example.com internal\nallow "+serverAddr)})
	for _, path := range []struct{ name, url string }{{"relayed", "http://" + serverAddr}, {"http", "http://example.com"}, {"https", "https://example.com"}} {
		for _, load := range []string{"connection", "request", "large"} {
			b.Run(path.name+"/"+load, func(b *testing.B) {
				client := g.client(1)
				client.Transport.(*http.Transport).DisableKeepAlives = load == "connection"
				fetch := func() {
					response, err := client.Get(path.url + "/" + load)
					require.NoError(b, err)
					defer response.Body.Close()
					n, err := io.Copy(io.Discard, response.Body)
					require.NoError(b, err)
					require.Equal(b, http.StatusOK, response.StatusCode)
					b.SetBytes(n)
				}
				fetch()
				for b.Loop() {
					fetch()
				}
			})
		}
	}
}
