//go:build host

package tests

import (
	"encoding/json"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// journal keeps an engine's log.
type journal struct {
	mu   sync.Mutex
	text strings.Builder
}

func (j *journal) Write(p []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.text.Write(p)
}

func (j *journal) logger() *slog.Logger {
	return slog.New(slog.NewTextHandler(j, &slog.HandlerOptions{Level: slog.LevelDebug}))
}

func (j *journal) await(t *testing.T, pattern string) {
	t.Helper()
	snapAwait(t, "a log that matches "+pattern, func() bool {
		j.mu.Lock()
		defer j.mu.Unlock()
		return regexp.MustCompile(pattern).MatchString(j.text.String())
	})
}

func deviceOf(t *testing.T, box *bulkhead.Sandbox, name string) bulkhead.Device {
	t.Helper()
	devices, err := box.Devices()
	require.NoError(t, err)
	i := slices.IndexFunc(devices, func(d bulkhead.Device) bool { return d.Name == name })
	require.GreaterOrEqual(t, i, 0, devices)
	return devices[i]
}

func TestStatesAndAFailedRefillAreLogged(t *testing.T) {
	log, ctx := &journal{}, t.Context()
	box := create(t, open(t, bulkhead.Config{Logger: log.logger()}), bulkhead.Spec{})
	require.NoError(t, box.Pause(ctx))
	require.NoError(t, box.Resume(ctx))
	require.NoError(t, unix.Kill(box.Info().PID, unix.SIGKILL))
	log.await(t, `sandbox=`+box.ID()+` state=ended error=.*signal 9`)
	require.NoError(t, box.Close())
	log.await(t, `(?s)state=running.*state=paused.*state=running.*state=ended.*state=closed`)

	// The sandbox takes the only id.
	create(t, open(t, bulkhead.Config{Logger: log.logger(), Spares: 1, FirstID: 1_950_000_100, IDs: 1}), bulkhead.Spec{})
	log.await(t, `level=WARN msg="could not make a spare.* kind=jail error=.*widen the range`)
}

func TestFailedDeviceIsLoggedAndCounted(t *testing.T) {
	log := &journal{}
	h := newDurableHost(t, bulkhead.Config{Logger: log.logger()})
	id := create(t, h.engine, bulkhead.Spec{Labels: h.labels()}).ID()
	h.reopen()
	box := h.box(t, id, bulkhead.Running)
	before := deviceOf(t, box, "disk")
	sh(t, box, "echo text >/file; sync")
	after := deviceOf(t, box, "disk")
	assert.Greater(t, after.Requests, before.Requests)
	assert.Greater(t, after.Interrupts, before.Interrupts)
	assert.Zero(t, after.Failures)

	fresh := snapFork(t, box, 1)[0]
	for _, box := range []*bulkhead.Sandbox{box, fresh} {
		require.NoError(t, unix.Prlimit(box.Info().PID, unix.RLIMIT_FSIZE, &unix.Rlimit{}, nil))
		sh(t, box, "echo more >/file; sync; true")
		log.await(t, `level=WARN msg="a device failed" sandbox=`+box.ID()+` device=disk .*write: .*file too large`)
		assert.Contains(t, deviceOf(t, box, "disk").LastFailure, "file too large")
		console, err := box.Console()
		require.NoError(t, err)
		assert.Contains(t, console, "I/O error")
	}
}

func TestMachineOfALaterReleaseIsLeftAlone(t *testing.T) {
	h := newDurableHost(t, bulkhead.Config{})
	id := create(t, h.engine, bulkhead.Spec{Labels: h.labels()}).ID()
	require.NoError(t, h.engine.Close())
	paths, err := filepath.Glob("/run/bulkhead/*/" + id + ".json")
	require.NoError(t, err)
	original := hostFile(t, paths[0])
	var record json.RawMessage
	require.NoError(t, store.ReadRecord(paths[0], &record))
	later, err := store.EncodeRecord(json.RawMessage(regexp.MustCompile(`"control":\d+`).ReplaceAll(record, []byte(`"control":99`))))
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(paths[0], later, 0o600))

	config := h.config
	config.StateDir, config.AssetsDir = sharedState(), asset("")
	_, err = bulkhead.Open(config)
	assert.ErrorIs(t, err, bulkhead.ErrVersion)
	require.NoError(t, os.WriteFile(paths[0], []byte(original), 0o600))
	h.reopen()
	assert.Equal(t, "alive", output(t, h.box(t, id, bulkhead.Running), "echo", "alive"))
}

func TestDaemonShowsAPausedGuestsConsoleAndCounters(t *testing.T) {
	d := serve(t)
	mine, theirs := d.as(d.cli("key", "create", "mine")), d.as(d.cli("key", "create", "theirs"))
	id := servedCreate(t, mine, client.Spec{CPUModel: "HOST"})
	servedOutput(t, mine, id, "sh", "-c", `printf '<2>plain \033[2J\n' >/dev/kmsg; printf 'raw \033[2J\n' >/dev/console`)
	snapAwait(t, "the console", func() bool { return strings.Contains(d.cli("console", id), `raw \x1b[2J`) })
	d.cli("pause", id)
	console, err := mine.Console(t.Context(), id)
	require.NoError(t, err)
	assert.Regexp(t, `plain .*\n`, console)
	assert.NotContains(t, console, "\x1b")
	stats, err := mine.Stats(t.Context(), id)
	require.NoError(t, err)
	assert.Equal(t, "root", stats.Devices[1].Name)
	assert.Regexp(t, `(?m)^vsock +[1-9]\d* +[1-9]\d* +[1-9]\d* +0 +-$`, d.cli("stats", id))

	_, err = theirs.Console(t.Context(), id)
	servedRefusal(t, http.StatusNotFound, err)
	_, err = mine.Create(t.Context(), client.Spec{CPUModel: "pentium"})
	servedRefusal(t, http.StatusBadRequest, err)
}
