package image

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// discardingRegistry has nothing, and takes everything.
func discardingRegistry(w http.ResponseWriter, r *http.Request) {
	switch r.Method {
	case http.MethodHead:
		w.WriteHeader(http.StatusNotFound)
	case http.MethodPost:
		w.Header().Set("Location", "upload")
		w.WriteHeader(http.StatusAccepted)
	case http.MethodPut:
		_, _ = io.Copy(io.Discard, r.Body)
		w.WriteHeader(http.StatusCreated)
	}
}

// BenchmarkSend exports and pushes BenchmarkPull's smallest image, each time as a new process would.
func BenchmarkSend(b *testing.B) {
	const size = 512 << 20
	s, path := newStore(b), filepath.Join(b.TempDir(), "layer")
	writeLargeLayer(path, "gzip", size)
	img := acquire(b, s, mustImport(b, s, path, "app").Name)
	server := httptest.NewServer(http.HandlerFunc(discardingRegistry))
	defer server.Close()
	for name, send := range map[string]func(*Store) error{
		"export": func(s *Store) error { return s.Export(b.Context(), img, io.Discard) },
		"push": func(s *Store) error {
			_, err := s.Push(b.Context(), img, server.Listener.Addr().String()+"/app", nil, nil)
			return err
		},
	} {
		b.Run(name, func(b *testing.B) {
			debug.FreeOSMemory()
			require.NoError(b, os.WriteFile("/proc/self/clear_refs", []byte("5"), 0)) // resets VmHWM
			b.SetBytes(size)
			start := cpuSeconds()
			for b.Loop() {
				require.NoError(b, send(openStore(b, s.dir)))
			}
			b.ReportMetric((cpuSeconds()-start)/float64(b.N), "cpu-s/op")
			_, status, _ := strings.Cut(string(must(os.ReadFile("/proc/self/status"))), "VmHWM:")
			var kib float64
			must(fmt.Sscan(status, &kib))
			b.ReportMetric(kib/1024, "peak-MiB")
		})
	}
}
