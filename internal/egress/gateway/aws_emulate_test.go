//go:build emulate

package gateway

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"encoding/binary"
	"hash/crc32"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/minio/minio-go/v7/pkg/signer"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/testkit/s3test"
)

// serveTunnels lets a program on this machine be the guest, by way of HTTPS_PROXY.
func (b *box) serveTunnels() (address string) {
	l := listen(b.t)
	serveOn(b.t, l, nil, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		gateway, err := b.dialContext(r.Context(), "tcp", r.Host)
		if err != nil {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		defer gateway.Close()
		client, _, _ := http.NewResponseController(w).Hijack()
		_, _ = io.WriteString(client, "HTTP/1.1 200 OK\r\n\r\n")
		go func() {
			defer client.Close()
			_, _ = io.Copy(client, gateway)
		}()
		_, _ = io.Copy(gateway, client)
	}))
	return l.Addr().String()
}

// This needs no emulated host, but like those tests it needs "make test-tools".
func TestEmulatedAWSClientsWorkWithPlaceholders(t *testing.T) {
	const top = "../../../"
	server := s3test.Start(t, top+"out/tools/s3/bin/weed")
	w := newWorld(t)
	go server.Relay(tlsListener(t, w, sharedAddr+":443", "s3.example.com"))
	b := w.box("allow s3.example.com", awsSecrets(s3test.Keys{ID: server.AccessKey, Secret: server.SecretKey})...)

	t.Run("boto3", func(t *testing.T) {
		home := t.TempDir()
		bundle := filepath.Join(home, "ca.pem")
		require.NoError(t, os.WriteFile(bundle, b.ca.PEM(), 0o600))
		cmd := exec.CommandContext(t.Context(), top+"out/tools/boto3/python", top+"tests/testdata/aws/objects.py", "https://s3.example.com", "multipart")
		cmd.Env = append(b.currentRules().Env(),
			"HOME="+home, "PYTHONPATH="+top+"out/tools/boto3", "AWS_CA_BUNDLE="+bundle, "AWS_EC2_METADATA_DISABLED=true", "HTTPS_PROXY=http://"+b.serveTunnels())
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		assert.Regexp(t, `^STREAMING-UNSIGNED-PAYLOAD-TRAILER\nUNSIGNED-PAYLOAD\na hash\n$`, string(out))
	})

	// The SDKs for Java and .NET send these. boto3 cannot.
	t.Run("signed chunks", func(t *testing.T) {
		data := make([]byte, 200_000)
		_, _ = rand.Read(data)
		sum := base64.StdEncoding.EncodeToString(binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE(data)))
		keys := s3test.Keys{ID: guestKeys.ID, Secret: guestKeys.Secret}
		for name, trailer := range map[string]http.Header{"plain": nil, "trailer": {"X-Amz-Checksum-Crc32": {sum}}} {
			r, err := http.NewRequestWithContext(t.Context(), http.MethodPut, bucketURL+"/"+name, bytes.NewReader(data))
			require.NoError(t, err)
			r.Trailer = trailer
			got := exchangeWith(t, b.client(1), signer.StreamingSignV4(r, keys.ID, keys.Secret, "", "us-east-1", int64(len(data)), time.Now().UTC(), s3test.Hasher()))
			require.Equal(t, 200, got.status, got.body)
			assert.True(t, string(data) == exchangeWith(t, b.client(1), signed(t, keys, "GET", bucketURL+"/"+name, "")).body, name)
		}
	})

	t.Run("the server takes no placeholder", func(t *testing.T) {
		b.update("allow s3.example.com")
		assert.Equal(t, 403, exchangeWith(t, b.client(1), signed(t, s3test.Keys{ID: server.AccessKey, Secret: guestKeys.Secret}, "GET", bucketURL+"/plain", "")).status)
	})
}
