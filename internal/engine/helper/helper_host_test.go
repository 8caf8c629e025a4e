//go:build host

package helper

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"reflect"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
)

// scramble changes a few of a request's digits and letters, and mostly leaves it JSON.
func scramble(body string) string {
	const others = "0123456789-.:/ex"
	changed := []byte(body)
	for range rand.N(4) {
		if i := rand.N(len(changed)); strings.Contains(others, body[i:i+1]) {
			changed[i] = others[rand.N(len(others))]
		}
	}
	return string(changed)
}

func TestHostAHostileFrontReachesOnlyWhatItWasGiven(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	pid := bystander(t)
	surroundings := func() (seen []string) {
		for _, path := range []string{fmt.Sprintf("/proc/%d/limits", pid), fmt.Sprintf("/proc/%d/cgroup", pid), "/proc/net/route"} {
			text, err := os.ReadFile(path)
			require.NoError(t, err)
			seen = append(seen, string(text))
		}
		return seen
	}
	before := surroundings()
	f := newFront(t, Config{AssetsDir: os.Getenv("BULKHEAD_ASSETS"), StateDir: t.TempDir(), Durable: true, Owner: "fuzz"})
	c := &Client{peer: f.Conn}
	// Each kind of handle starts at 1.
	_, socket, log, err := c.StartVMM(Limits{})
	require.NoError(t, err)
	_, tap, err := c.NewLink()
	require.NoError(t, err)
	defer calls.CloseAll([]*os.File{socket, log, tap})

	// These make more, or wait for as long as their subject lasts. Its end comes last.
	spared := []string{string(startGateway), "link.create", string(wait), "link.await"}
	methods := slices.DeleteFunc(slices.Sorted(maps.Keys(f.server.table())), func(name string) bool { return slices.Contains(spared, name) })
	slices.SortStableFunc(methods, func(a, b string) int { return strings.Count(a, "release") - strings.Count(b, "release") })
	for _, method := range methods {
		for _, body := range hostileBodies(1) {
			for _, text := range []string{body, scramble(body), scramble(body)} {
				if !json.Valid([]byte(text)) || method == string(startVMM) && text != body {
					continue
				}
				_, err := f.send(t.Context(), method, strings.ReplaceAll(text, "4242", strconv.Itoa(pid)), []*os.File{log, tap}[rand.N(2)])
				require.NotErrorIs(t, err, calls.ErrGone, "%s %s", method, text)
			}
		}
	}
	for handle, j := range f.server.jails.All() {
		assert.NotNil(t, j.child, "it has adopted process %d", j.pid)
		require.NoError(t, tell(c, release, releasing{Handle: handle}))
	}
	assert.Equal(t, before, surroundings())
}

func TestHostAPageMapShowsNoPhysicalAddress(t *testing.T) {
	page := make([]byte, 1<<20)
	page[0] = 1
	frameOf := func(f *os.File, err error) uint64 {
		require.NoError(t, err)
		defer f.Close()
		entry := make([]byte, 8)
		_, err = f.ReadAt(entry, int64(reflect.ValueOf(page).Pointer())/int64(os.Getpagesize())*8)
		require.NoError(t, err)
		return binary.LittleEndian.Uint64(entry) & (1<<55 - 1)
	}
	assert.NotZero(t, frameOf(os.Open("/proc/self/pagemap")))
	assert.Zero(t, frameOf(openWithoutAdmin("/proc/self/pagemap")))
	runtime.KeepAlive(page)
}
