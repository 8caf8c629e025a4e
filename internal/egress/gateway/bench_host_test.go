//go:build host

package gateway

import (
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
)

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
	g := l.guest("allow example.com internal\nallow " + serverAddr)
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
