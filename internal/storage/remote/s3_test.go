//go:build emulate

package remote

import (
	"crypto/rand"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// startS3 runs SeaweedFS on loopback, with one bucket. Location lacks a prefix.
func startS3(t *testing.T) Config {
	dir := t.TempDir()
	c := Config{AccessKey: rand.Text(), SecretKey: rand.Text(), Timeout: time.Minute}
	identities := fmt.Sprintf(`{"identities":[{"name":"test","actions":["Admin","Read","Write","List"],`+
		`"credentials":[{"accessKey":%q,"secretKey":%q}]}]}`, c.AccessKey, c.SecretKey)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "s3.json"), []byte(identities), 0o600))
	args := []string{
		"server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=128",
		"-master.electionTimeout=1s", "-volume.max=0", "-volume.minFreeSpace=64MiB", "-filer.localSocket=filer.sock",
		"-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock",
	}
	var listeners []net.Listener
	for _, flag := range []string{"s3.port", "s3.port.grpc", "master.port", "master.port.grpc", "volume.port", "volume.port.grpc", "filer.port", "filer.port.grpc"} {
		// Below the ports that the kernel hands out, so that no connection takes one meanwhile.
		for {
			port := 20000 + mathrand.N(10000)
			if l, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil {
				listeners, args = append(listeners, l), append(args, fmt.Sprintf("-%s=%d", flag, port))
				break
			}
		}
	}
	for _, l := range listeners {
		require.NoError(t, l.Close())
	}
	weed, err := filepath.Abs("../../../out/tools/s3/bin/weed")
	require.NoError(t, err)
	log, err := os.Create(filepath.Join(dir, "log"))
	require.NoError(t, err)
	server := exec.Command(weed, args...)
	server.Dir, server.Env, server.Stdout, server.Stderr = dir, []string{"HOME=" + dir}, log, log
	server.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} // in case the test times out
	require.NoError(t, server.Start(), "scripts/s3.sh installs it")
	ended := make(chan struct{})
	go func() { _ = server.Wait(); close(ended) }()
	t.Cleanup(func() {
		_ = server.Process.Kill()
		<-ended
		if text, _ := os.ReadFile(log.Name()); t.Failed() {
			t.Logf("the server's log ends:\n%s", text[max(len(text)-3000, 0):])
		}
		_ = log.Close()
	})

	c.Location = "s3://bucket?endpoint=http://" + listeners[0].Addr().String()
	b, err := openBucket(&c)
	require.NoError(t, err)
	defer b.close()
	for deadline := time.Now().Add(3 * time.Minute); ; {
		_ = b.client.MakeBucket(t.Context(), b.bucket, minio.MakeBucketOptions{}) // the put says whether it exists
		err := b.put(t.Context(), "ready", io.NewSectionReader(strings.NewReader("x"), 0, 1), false)
		if err == nil {
			return c
		}
		require.True(t, time.Now().Before(deadline), "the server is not ready: %v", err)
		select {
		case <-ended:
			t.Fatal("the server has ended")
		case <-time.After(200 * time.Millisecond):
		}
	}
}

// This needs no emulated host, but like those tests it needs "make test-tools".
func TestEmulatedS3(t *testing.T) {
	server := startS3(t)
	fresh := func() Config {
		c := server
		c.Location = strings.Replace(c.Location, "?", "/fleet/"+store.NewID()+"?", 1)
		return c
	}
	testProtocol(t, fresh)

	t.Run("a layer goes in several parts", func(t *testing.T) {
		h := newHost(t, fresh())
		_, err := h.identify(t.Context(), true)
		require.NoError(t, err)
		data := make([]byte, 40<<20)
		_, _ = rand.Read(data)
		h.overwrite("layers/large/copy", string(data))
		require.True(t, h.content("layers/large/copy") == string(data))
	})
	t.Run("a wrong key or bucket is not an absent sandbox", func(t *testing.T) {
		wrongKey, wrongBucket := fresh(), fresh()
		wrongKey.SecretKey, wrongBucket.Location = "wrong", strings.Replace(wrongBucket.Location, "bucket", "other", 1)
		for reason, c := range map[string]Config{"403": wrongKey, "NoSuchBucket": wrongBucket} {
			_, err := newHost(t, c).Find(t.Context(), "box")
			require.ErrorContains(t, err, reason)
			require.NotErrorIs(t, err, store.ErrNotFound)
		}
	})
}
