//go:build host

package tests

import (
	"io"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

func TestForksOfABusyGuestAreWhole(t *testing.T) {
	inLab(t, func(l *lab) {
		labServe(l.listen("7007"), func(conn net.Conn) { _, _ = io.Copy(conn, conn) })
		parent := l.create(open(t, l.config()), debian(), labPolicy(t, "allow echo.example.com:7007 passthrough internal"))
		program, err := os.ReadFile("testdata/busy.py")
		require.NoError(t, err)
		sh(t, parent, "mkfifo /dev/shm/answer")
		_, err = parent.Command(t.Context(), "python3", "-S", "-c", string(program)).Background()
		require.NoError(t, err)
		check := func(box *bulkhead.Sandbox) {
			want, got, _ := strings.Cut(sh(t, box, ": >/dev/shm/ask; cat /dev/shm/answer"), "\n")
			require.Regexp(t, `^\d+ \d+ \d+$`, want)
			require.Equal(t, want, got, "the checksums of the heap, of what the disk has read, and of the disk")
		}

		check(parent)
		count := 3 // also on the unusual hosts, which are slow
		if full() && os.Getenv("BULKHEAD_TEST_HOST") == "" {
			count = 100
		}
		for range count {
			forks, err := parent.Fork(t.Context(), 1)
			require.NoError(t, err)
			require.NoError(t, parent.Pause(t.Context())) // the copy gets the CPU
			check(forks[0])
			require.NoError(t, forks[0].Close())
			require.NoError(t, parent.Resume(t.Context()))
		}
		check(parent)
		t.Log(count, "forks")
	})
}
