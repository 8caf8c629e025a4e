package bench

import (
	"context"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strconv"

	"github.com/bulkhead-vm/bulkhead"
)

const connections = 20

// loopback resolves every name to this host.
type loopback struct{}

func (loopback) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	return []netip.Addr{netip.MustParseAddr("127.0.0.1")}, nil
}

// measureGateway fetches from its own servers on loopback, through the gateway.
func measureGateway(s *session) error {
	body := make([]byte, transferMiB*mib)
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/large" {
			w.Header().Set("Content-Length", strconv.Itoa(len(body)))
			_, _ = w.Write(body) // the guest notices if it is cut short
		}
	})
	plain, secure := httptest.NewServer(handler), httptest.NewTLSServer(handler)
	defer plain.Close()
	defer secure.Close()

	spec := s.spec(guestMiB)
	spec.Policy = &bulkhead.Policy{}
	urls := map[string]string{}
	for scheme, server := range map[string]*httptest.Server{"http": plain, "https": secure} {
		port := server.Listener.Addr().(*net.TCPAddr).Port
		// The name is the one in the server's certificate.
		urls[scheme] = fmt.Sprintf("%s://example.com:%d", scheme, port)
		for _, host := range []string{"example.com", "127.0.0.1"} {
			rule, err := bulkhead.ParseAllow(fmt.Sprintf("%s:%d", host, port))
			if err != nil {
				return err
			}
			spec.Policy.Allow = append(spec.Policy.Allow, rule)
		}
	}
	box, err := s.sandbox(spec, bulkhead.Upstream{
		Resolver: loopback{}, RootCAs: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw}),
	})
	if err != nil {
		return err
	}
	w := s.startWorker(box)
	var trials []trial
	for _, scheme := range []string{"http", "https"} {
		trials = append(trials,
			rate("gateway/download/"+scheme, "MiB/s", transferMiB, w.task("get", 1, urls[scheme]+"/large")),
			rate("gateway/connections/"+scheme, "conn/s", connections, w.task("get", connections, urls[scheme])))
	}
	return s.sample(trials...)
}
