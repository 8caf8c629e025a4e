// Package s3test runs the tests' S3 server, which is SeaweedFS, on loopback.
package s3test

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
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/stretchr/testify/require"
)

// Bucket is a server's only one.
const Bucket = "bucket"

// Server speaks plain HTTP, and checks every signature.
type Server struct{ Address, AccessKey, SecretKey string }

// Start returns once the bucket takes objects. program is what scripts/s3.sh installs.
func Start(t *testing.T, program string) Server {
	dir := t.TempDir()
	s := Server{AccessKey: rand.Text(), SecretKey: rand.Text()}
	identities := fmt.Sprintf(`{"identities":[{"name":"test","actions":["Admin","Read","Write","List"],`+
		`"credentials":[{"accessKey":%q,"secretKey":%q}]}]}`, s.AccessKey, s.SecretKey)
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
	weed, err := filepath.Abs(program)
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

	s.Address = listeners[0].Addr().String()
	s.await(t, ended)
	return s
}

func (s Server) await(t *testing.T, ended <-chan struct{}) {
	client, err := minio.New(s.Address, &minio.Options{Creds: credentials.NewStaticV4(s.AccessKey, s.SecretKey, ""), Region: "us-east-1", MaxRetries: 1})
	require.NoError(t, err)
	for deadline := time.Now().Add(5 * time.Minute); ; {
		_ = client.MakeBucket(t.Context(), Bucket, minio.MakeBucketOptions{}) // the put says whether it exists
		_, err := client.PutObject(t.Context(), Bucket, "ready", strings.NewReader("x"), 1, minio.PutObjectOptions{})
		if err == nil {
			return
		}
		require.True(t, time.Now().Before(deadline), "the server is not ready: %v", err)
		select {
		case <-ended:
			t.Fatal("the server has ended")
		case <-time.After(200 * time.Millisecond):
		}
	}
}

// Relay passes the bytes of each of a listener's connections to the server, and back.
func (s Server) Relay(l net.Listener) {
	for guest, err := l.Accept(); err == nil; guest, err = l.Accept() {
		go func() {
			defer guest.Close()
			server, err := net.Dial("tcp", s.Address)
			if err != nil {
				return
			}
			go func() {
				defer server.Close()
				_, _ = io.Copy(server, guest)
			}()
			_, _ = io.Copy(guest, server)
		}()
	}
}
