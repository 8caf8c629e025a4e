//go:build emulate

package remote_test

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

// The counter is in a shell's memory, and each line also goes to the guest's disk.
const counter = `n=0; while true; do n=$((n+1)); echo $n >>/counts; sleep 0.1; done`

func TestEmulatedProcessCountsOnAcrossHosts(t *testing.T) {
	if role := os.Getenv("REMOTE_TEST_ROLE"); role != "" {
		onHost(t, role, os.Getenv("REMOTE_TEST_SHARE"))
		return
	}
	share := t.TempDir()
	self, err := os.Executable()
	require.NoError(t, err)
	for _, role := range []string{"first", "second"} {
		out, err := exec.CommandContext(t.Context(), "../../../out/bin/bulkhead-emulate", "--memory=1G", "--timeout=15m", "--share", share, "--",
			"env", "REMOTE_TEST_ROLE="+role, "REMOTE_TEST_SHARE="+share, self, "-test.v", "-test.run=^"+t.Name()+"$").CombinedOutput()
		t.Logf("the %s host:\n%s", role, out)
		require.NoError(t, err, `this needs "make build"`)
	}
	left, err := os.ReadDir(filepath.Join(share, "store", "sandboxes"))
	require.NoError(t, err)
	require.Empty(t, left)
}

func onHost(t *testing.T, role, share string) {
	ctx, note := t.Context(), filepath.Join(share, "note")
	engine, err := bulkhead.Open(bulkhead.Config{
		StateDir: "/scratch/state", AssetsDir: "../../../out/lib/bulkhead", Spares: -1, Timeout: 5 * time.Minute,
		Remote: filepath.Join(share, "store"), RemoteKeyFile: filepath.Join(share, "key"),
	})
	require.NoError(t, err)
	defer func() { require.NoError(t, engine.Close()) }()

	if role == "first" {
		box, err := engine.Create(ctx, bulkhead.Spec{Memory: 128 << 20, Cold: true})
		require.NoError(t, err)
		process, err := box.Command(ctx, "sh", "-c", counter).Background()
		require.NoError(t, err)
		count := countPast(t, box, 2)
		require.NoError(t, box.Suspend(ctx))
		require.NoError(t, os.WriteFile(note, fmt.Appendln(nil, box.ID(), process.ID, count), 0o644))
		var size int64
		require.NoError(t, filepath.Walk(filepath.Join(share, "store"), func(_ string, info fs.FileInfo, err error) error {
			if err == nil && info.Mode().IsRegular() {
				size += info.Size()
			}
			return err
		}))
		t.Logf("counted to %d; the store holds %d bytes; the suspension wrote %d before compression", count, size, box.Info().LastWritten)
		return
	}

	text, err := os.ReadFile(note)
	require.NoError(t, err)
	var id string
	var process uint64
	var before int
	_, err = fmt.Sscan(string(text), &id, &process, &before)
	require.NoError(t, err)
	box, err := engine.Sandbox(id)
	require.NoError(t, err)
	require.NoError(t, box.Resume(ctx))
	resumed := countPast(t, box, before-1)
	t.Logf("counted from %d to %d", resumed, countPast(t, box, resumed+2))
	require.NoError(t, box.Process(process).Kill(ctx))
}

// countPast waits for the counter to pass least, and checks that it has never
// skipped a number or started again.
func countPast(t *testing.T, box *bulkhead.Sandbox, least int) int {
	for ; ; time.Sleep(100 * time.Millisecond) {
		text, err := box.FS().ReadFile("counts")
		if err != nil {
			require.ErrorIs(t, err, fs.ErrNotExist)
		}
		lines := strings.Split(string(text), "\n")
		lines = lines[:len(lines)-1]
		for i, line := range lines {
			require.Equal(t, fmt.Sprint(i+1), line)
		}
		if len(lines) > least {
			return len(lines)
		}
	}
}
