package image

import (
	"archive/tar"
	"bufio"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"
)

const filesPerGiB = 100_000

// BenchmarkPull converts one-layer images from a registry on loopback. CPU time and
// peak resident memory are this process's, the registry's included.
func BenchmarkPull(b *testing.B) {
	for _, c := range []struct {
		compression string
		mib         int64
	}{{"gzip", 512}, {"gzip", 1024}, {"gzip", 2048}, {"zstd", 2048}} {
		b.Run(fmt.Sprintf("%s/%dMiB", c.compression, c.mib), func(b *testing.B) {
			r, path := newRegistry(b), filepath.Join(b.TempDir(), "layer")
			layer, diffID := writeLargeLayer(path, c.compression, c.mib<<20)
			r.handle(layer.Digest, func(w http.ResponseWriter, req *http.Request) { http.ServeFile(w, req, path) })
			config := r.add(mediaOCIConfig, recipe{layers: [][]byte{nil}, diffIDs: []string{diffID}}.configJSON())
			name := r.tag("1", r.addJSON(mediaOCIManifest, manifest{SchemaVersion: 2, Config: &config, Layers: []descriptor{layer}}))
			s := newStore(b)
			debug.FreeOSMemory()
			require.NoError(b, os.WriteFile("/proc/self/clear_refs", []byte("5"), 0)) // resets VmHWM
			b.SetBytes(c.mib << 20)
			start := cpuSeconds()
			for b.Loop() {
				info := mustPull(b, s, name)
				b.StopTimer()
				require.Greater(b, info.Size, c.mib<<20)
				require.NoError(b, s.Remove(name))
				b.StartTimer()
			}
			b.ReportMetric((cpuSeconds()-start)/float64(b.N), "cpu-s/op")
			_, status, _ := strings.Cut(string(must(os.ReadFile("/proc/self/status"))), "VmHWM:")
			var kib float64
			must(fmt.Sscan(status, &kib))
			b.ReportMetric(kib/1024, "peak-MiB")
			b.ReportMetric(float64(layer.Size>>20), "layer-MiB")
		})
	}
}

func cpuSeconds() float64 {
	var usage syscall.Rusage
	must(0, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e9
}

// writeLargeLayer writes size bytes of files, twenty to a folder, that compress
// about four to one.
func writeLargeLayer(path, compression string, size int64) (layer descriptor, diffID string) {
	f := must(os.Create(path))
	defer f.Close()
	blobSum, tarSum := sha256.New(), sha256.New()
	buffered := bufio.NewWriterSize(io.MultiWriter(f, blobSum), 1<<20)
	var packer io.WriteCloser = gzip.NewWriter(buffered)
	if compression == "zstd" {
		packer = must(zstd.NewWriter(buffered))
	}
	archive := tar.NewWriter(io.MultiWriter(packer, tarSum))
	random, words := rand.New(rand.NewPCG(1, 2)), noise(8<<10)
	files := size * filesPerGiB >> 30
	var content []byte
	for i := range files {
		length := size/files + 1
		for content = content[:0]; int64(len(content)) < length; {
			content = append(content, words[random.IntN(len(words)/8)*8:][:8]...)
		}
		e := file(fmt.Sprintf("usr/lib/group-%d/package-%d/module-%d.py", i/2000, i/20, i), "")
		e.Size = length
		must(0, archive.WriteHeader(&e.Header))
		must(archive.Write(content[:length]))
	}
	must(0, archive.Close())
	must(0, packer.Close())
	must(0, buffered.Flush())
	must(0, f.Sync())
	return descriptor{Digest: hashDigest(blobSum), Size: must(f.Stat()).Size()}, hashDigest(tarSum)
}

// BenchmarkPullOnBase pulls images that each add 1 MiB to one base, from a registry on loopback.
// The first, which brings the base, is timed apart. The smaller base is as large as Debian's image.
func BenchmarkPullOnBase(b *testing.B) {
	for _, mib := range []int64{128, 1024} {
		b.Run(fmt.Sprintf("%dMiB", mib), func(b *testing.B) {
			r, s, path := newRegistry(b), newStore(b), filepath.Join(b.TempDir(), "layer")
			base, diffID := writeLargeLayer(path, "gzip", mib<<20)
			var downloads atomic.Int32
			r.handle(base.Digest, func(w http.ResponseWriter, req *http.Request) {
				if req.Method == http.MethodGet {
					downloads.Add(1)
				}
				http.ServeFile(w, req, path)
			})
			count, content := 0, noise(1<<20)
			next := func() string {
				count++
				own := tarOf(file(fmt.Sprint("usr/lib/group-1/package-100/own-", count), content))
				return r.onBase([]descriptor{base}, []string{diffID}, fmt.Sprint(count), own)
			}
			name, start := next(), time.Now()
			baseSize := mustPull(b, s, name).Layers[0].Size
			first := time.Since(start)
			for b.Loop() {
				b.StopTimer()
				name = next()
				b.StartTimer()
				mustPull(b, s, name)
			}
			require.Equal(b, int32(1), downloads.Load())
			b.ReportMetric(first.Seconds(), "first-s")
			b.ReportMetric(float64(baseSize)/(1<<20), "base-MiB")
			b.ReportMetric(float64(storedBytes(b, s)-baseSize)/(1<<20), "rest-MiB")
		})
	}
}
