package emulate

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func diskWith(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "disk")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func labelled(label string) string { return strings.Repeat("\x00", labelOffset) + label }

func TestOtherFilesAreNeverFormatted(t *testing.T) {
	for content, want := range map[string]string{
		"my notes":                  "left alone",
		labelled("home"):            "left alone",
		labelled(labelPrefix + "2"): "newer bulkhead-emulate",
	} {
		path := diskWith(t, content)
		_, err := openDisk(t.Context(), path, "")
		require.ErrorContains(t, err, want)
		after, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, content, string(after))
	}
}

func TestStateDiskServesOneHostAtATime(t *testing.T) {
	path := diskWith(t, labelled(diskLabel))
	first, err := openDisk(t.Context(), path, "")
	require.NoError(t, err)
	defer first.Close()
	_, err = openDisk(t.Context(), path, "")
	assert.ErrorContains(t, err, "another emulated host")
}
