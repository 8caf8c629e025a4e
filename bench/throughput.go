package bench

import (
	"bytes"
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

const (
	transferMiB = 8
	connections = 20
)

// load returns a function that runs /load, with stdin as its input.
func (s *session) load(box *bulkhead.Sandbox, stdin []byte, name string, count int, arg string) func() error {
	return func() error {
		var log bytes.Buffer
		cmd := box.Command(s.ctx, "/load", name, strconv.Itoa(count), arg)
		cmd.Stdin, cmd.Stderr = bytes.NewReader(stdin), &log
		if err := cmd.Run(); err != nil {
			return fmt.Errorf("%w: %q", err, &log)
		}
		return nil
	}
}

func measureThroughput(s *session) error {
	box, err := s.sandbox(s.spec(128), bulkhead.Upstream{})
	if err != nil {
		return err
	}
	return s.sample(
		rate("throughput/stdin", "MiB/s", transferMiB, s.load(box, make([]byte, transferMiB*mib), "drain", 0, "")),
		rate("throughput/stdout", "MiB/s", transferMiB, s.load(box, nil, "send", transferMiB, "")),
		rate("throughput/disk-write", "MiB/s", transferMiB, s.load(box, nil, "write", transferMiB, "/file")),
		rate("throughput/disk-read", "MiB/s", transferMiB, s.load(box, nil, "read", 0, "/file")),
	)
}

// loopback resolves every name to this host.
type loopback struct{}

func (loopback) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	return []netip.Addr{netip.MustParseAddr("127.0.0.1")}, nil
}

// measureNetwork fetches from its own servers on loopback, through the gateway.
func measureNetwork(s *session) error {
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

	spec := s.spec(128)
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
	var trials []trial
	for _, scheme := range []string{"http", "https"} {
		trials = append(trials,
			rate("network/download/"+scheme, "MiB/s", transferMiB, s.load(box, nil, "get", 1, urls[scheme]+"/large")),
			rate("network/connections/"+scheme, "conn/s", connections, s.load(box, nil, "get", connections, urls[scheme])))
	}
	return s.sample(trials...)
}
