package vsock

import (
	"testing"

	"github.com/bulkhead-vm/bulkhead/virtio/internal/driver"
)

// BenchmarkStream moves a MiB each way, and includes the cost of the test's
// guest. With -benchtime 4200x it takes the counters past 4 GiB from zero.
func BenchmarkStream(b *testing.B) {
	g := newGuest(b, driver.Options{})
	host, s := g.connect()
	data := driver.Noise(1, 1<<20)
	b.SetBytes(2 << 20)
	for b.Loop() {
		toGuest, toHost := flows(host, s, data)
		g.finish(window, toGuest, toHost)
	}
}
