//go:build host

package tests

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

// Two state folders stand for two hosts, or for one before and after a reboot.
func TestASandboxThatMovesKnowsWhatItLostAndKeepsHTTPS(t *testing.T) {
	inLab(t, func(l *lab) {
		ctx, config, waiting := t.Context(), l.config(), make(chan struct{}, 1)
		l.HandleFunc("/stall", func(_ http.ResponseWriter, r *http.Request) {
			waiting <- struct{}{}
			<-r.Context().Done()
		})
		l.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) {
			_, password, _ := r.BasicAuth()
			_, _ = fmt.Fprintf(w, `{"error": "bad key: %s"}`, password)
		})
		config.Remote, config.RemoteKeyFile = t.TempDir(), filepath.Join(t.TempDir(), "key")
		token := bulkhead.Secret{Name: "TOKEN", Value: rand.Text(), Hosts: []string{"api.example.com"}}
		policy := labPolicy(t, "allow api.example.com internal", token)
		box := l.create(open(t, config), bulkhead.Spec{}, policy)
		// The copy of the bundle stands for a program that has read it once.
		sh(t, box, "cp $SSL_CERT_FILE /trusted.pem")
		const ask = `SSL_CERT_FILE=/trusted.pem SSL_CERT_DIR=/none wget -O /got https://me:$TOKEN@api.example.com/echo && cat /got`
		const masked = `{"error": "bad key: **************************"}`
		require.Equal(t, masked, sh(t, box, ask))

		download, err := box.Command(ctx, "wget", "-O", "/dev/null", "http://api.example.com/stall").Background()
		require.NoError(t, err)
		<-waiting
		require.Error(t, snapFork(t, box, 1)[0].Process(download.ID).Wait(ctx), "in a fork the download fails by itself")
		require.NoError(t, box.Suspend(ctx))

		config.StateDir = t.TempDir()
		box, err = open(t, config).Sandbox(box.ID())
		require.NoError(t, err)
		require.NoError(t, box.Resume(ctx))
		require.Error(t, box.Process(download.ID).Wait(ctx), "and so it does after a resume")
		assert.Equal(t, []string{"TOKEN"}, box.Info().MissingSecrets)
		assert.Contains(t, labFailure(t, box, ask), "403")
		assert.Contains(t, fmt.Sprint(box.Denials()), "the value of the secret TOKEN is gone")
		require.NoError(t, box.SetPolicy(ctx, policy))
		assert.Empty(t, box.Info().MissingSecrets)
		assert.Equal(t, masked, sh(t, box, ask))
	})
}
