// Command secret has a sandbox call an API with a key that it never holds.
package main

import (
	"context"
	"encoding/pem"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"

	"github.com/bulkhead-vm/bulkhead"
)

const key = "the-real-key"

func main() {
	spec := bulkhead.Spec{Image: "python:3.13", Memory: 256 << 20}
	if flag.Parse(); flag.NArg() > 0 {
		spec.Image, spec.RootFS = "", flag.Arg(0) // a root disk that has curl
	}
	if err := run(context.Background(), spec); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, spec bulkhead.Spec) (err error) {
	api, upstream := standIn()
	defer api.Close()
	engine, err := bulkhead.Open(bulkhead.Config{StateDir: os.Getenv("BULKHEAD_STATE"), Upstream: upstream})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, engine.Close()) }()

	port := uint16(api.Listener.Addr().(*net.TCPAddr).Port)
	host := fmt.Sprint("example.com:", port)
	spec.Policy = &bulkhead.Policy{
		Allow: []bulkhead.Rule{
			{Host: "example.com", Ports: []bulkhead.PortRange{{First: port}}},
			{Host: "127.0.0.1", Ports: []bulkhead.PortRange{{First: port}}}, // only the stand-in needs this
		},
		Secrets: []bulkhead.Secret{{Name: "API_KEY", Value: key, Hosts: []string{host}, Headers: []string{"Authorization"}}},
	}
	box, err := engine.Create(ctx, spec)
	if err != nil {
		return err
	}
	held, err := box.Command(ctx, "printenv", "API_KEY").Output()
	if err != nil {
		return err
	}
	fmt.Println("the sandbox holds the key:", string(held) == key+"\n")

	cmd := box.Command(ctx, "sh", "-c", `curl -sS -H "Authorization: Bearer $API_KEY" "https://$0/"`, host)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd.Run()
}

// standIn plays the API on this host. A real one needs no Upstream.
func standIn() (*httptest.Server, bulkhead.Upstream) {
	api := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "the API got the key:", r.Header.Get("Authorization") == "Bearer "+key)
	}))
	return api, bulkhead.Upstream{Resolver: loopback{}, RootCAs: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: api.Certificate().Raw})}
}

type loopback struct{}

func (loopback) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	return []netip.Addr{netip.MustParseAddr("127.0.0.1")}, nil
}
