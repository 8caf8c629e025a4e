//go:build host

package egress_test

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/egress"
	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/internal/engine/helper"
)

type rootHelper struct{ *helper.Client }

func (h rootHelper) StartGateway() (_ egress.Process, socket, log *os.File, err error) {
	return h.Client.StartGateway()
}

// BenchmarkHostStart is what a network adds to a create, with a spare link and with none.
func BenchmarkHostStart(b *testing.B) {
	var large strings.Builder
	for i := range 5000 {
		fmt.Fprintf(&large, "allow tcp://10.%d.%d.1:443\n", i/256, i%256)
	}
	for _, c := range []struct {
		name, file string
		spares     int
	}{
		{"no-spare", "", 0}, {"none", "", 1}, {"names", "allow example.com\nallow *.example.org", 1}, {"public", "allow public", 1}, {"5000", large.String(), 1},
	} {
		b.Run(c.name, func(b *testing.B) {
			p, err := policy.ParseFile(c.name, strings.NewReader(c.file))
			require.NoError(b, err)
			host := rootHelper{helper.InProcess(helper.Config{AssetsDir: os.Getenv("BULKHEAD_ASSETS")})}
			defer host.Close()
			networks := egress.New(egress.Config{Host: host, Spares: c.spares, Timeout: time.Minute, Logger: slog.Default()})
			defer networks.Close()
			require.NoError(b, networks.Warm())
			for b.Loop() {
				rules, err := gateway.Compile(p)
				require.NoError(b, err)
				n, err := networks.Start(egress.Options{Rules: rules})
				b.StopTimer()
				require.NoError(b, err)
				require.NoError(b, errors.Join(n.Close(), networks.Warm()))
				b.StartTimer()
			}
		})
	}
}
