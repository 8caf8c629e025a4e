//go:build emulate

package remote

import (
	"crypto/rand"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/testkit/s3test"
)

// startS3 returns the settings for a server with one bucket. Location lacks a prefix.
func startS3(t *testing.T) Config {
	server := s3test.Start(t, "../../../out/tools/s3/bin/weed")
	return Config{
		Location:  "s3://" + s3test.Bucket + "?endpoint=http://" + server.Address,
		AccessKey: server.AccessKey, SecretKey: server.SecretKey, Timeout: time.Minute,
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
