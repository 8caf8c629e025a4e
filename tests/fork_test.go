//go:build host

package tests

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

func TestForksCarryOnApart(t *testing.T) {
	parent := create(t, open(t, bulkhead.Config{}), bulkhead.Spec{Labels: map[string]string{"job": "a"}})
	shell := snapStartShell(t, parent)
	shell.ask(t, parent, "mine=parent; echo parent >/file; sync")

	_, err := parent.Fork(t.Context(), 0)
	require.ErrorIs(t, err, bulkhead.ErrInvalid)
	_, err = parent.Fork(t.Context(), 1025)
	require.ErrorIs(t, err, bulkhead.ErrInvalid)

	forks := snapFork(t, parent, rounds(2, 50))
	all, drawn := append(slices.Clone(forks), parent), map[string]bool{}
	for _, box := range all {
		random, found, _ := strings.Cut(shell.ask(t, box, `read -r first </proc/sys/kernel/random/uuid; read -r text </file; echo "$first $mine $text"; `+
			`mine=`+box.ID()+`; echo $mine >/file; echo $mine >/dev/shm/file; `+snapFromDisk), " ")
		drawn[random] = true
		assert.Equal(t, "parent parent", found)
	}
	assert.Len(t, drawn, len(all), "first random bytes")
	for _, box := range all {
		assert.Equal(t, strings.Repeat(box.ID()+" ", 3), shell.ask(t, box, `read -r a </file; read -r b </dev/shm/file; echo "$mine $a $b "`))
		assert.Equal(t, box.ID(), snapRead(t, box, "etc/hostname"))
		assert.Contains(t, snapRead(t, box, "etc/hosts"), "127.0.1.1\t"+box.ID())
		assert.Equal(t, "a", box.Info().Labels["job"])
	}

	t.Run("a fork outlives its parent and forks in turn", func(t *testing.T) {
		require.NoError(t, parent.Close())
		grandchild := snapFork(t, forks[0], 1, bulkhead.ForkOptions{Labels: map[string]string{"own": "b"}})[0]
		assert.Equal(t, map[string]string{"own": "b"}, grandchild.Info().Labels)
		assert.Equal(t, forks[0].ID(), shell.ask(t, grandchild, "echo $mine"))
		assert.Equal(t, grandchild.ID(), snapRead(t, grandchild, "proc/sys/kernel/hostname"))
	})
}

func TestCopiesAreRenewedBeforeUserCodeRuns(t *testing.T) {
	parent := create(t, open(t, bulkhead.Config{}), bulkhead.Spec{})
	// This never rests, so it would run in any instant that a copy left to it.
	spinner, err := parent.Command(t.Context(), "sh", "-c", `
		date 010100002001 >/dev/null
		while :; do
			read -r random </proc/sys/kernel/random/uuid
			read -r name </proc/sys/kernel/hostname
			[ "$name" = `+parent.ID()+` ] || break
			echo "$random" >>/dev/shm/before
		done
		read -r random </proc/sys/kernel/random/uuid
		echo "$random" >/dev/shm/after`).Background()
	require.NoError(t, err)
	snapAwait(t, "the first draw", func() bool {
		info, err := parent.FS().Stat("dev/shm/before")
		return err == nil && info.Size() > 0
	})
	old, err := parent.FS().Stat("dev/shm/before")
	require.NoError(t, err)
	require.Less(t, old.ModTime().Year(), 2002, "the parent's clock is in the past")

	require.NoError(t, parent.Pause(t.Context()))
	began := time.Now()
	before, after := map[string]bool{}, map[string]bool{}
	forks := snapFork(t, parent, rounds(3, 10))
	assert.Equal(t, bulkhead.Paused, parent.State())
	for _, fork := range forks {
		require.NoError(t, fork.Process(spinner.ID).Wait(t.Context()))
		before[snapRead(t, fork, "dev/shm/before")], after[snapRead(t, fork, "dev/shm/after")] = true, true
		info, err := fork.FS().Stat("dev/shm/after")
		require.NoError(t, err)
		assert.WithinRange(t, info.ModTime(), began.Add(-time.Second), time.Now().Add(time.Second))
	}
	assert.Len(t, before, 1, "no copy drew anything more under its parent's name")
	assert.Len(t, after, len(forks))
}

func TestForkLeavesTheParentsStreamsAlone(t *testing.T) {
	parent := create(t, open(t, bulkhead.Config{}), bulkhead.Spec{})
	cat := parent.Command(t.Context(), "cat")
	in, err := cat.StdinPipe()
	require.NoError(t, err)
	out, err := cat.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cat.Start())

	sent, received, stop := sha256.New(), sha256.New(), make(chan struct{})
	go func() {
		defer in.Close()
		for {
			select {
			case <-stop:
				return
			default:
				_, _ = io.CopyN(io.MultiWriter(in, sent), rand.Reader, 16<<10) // a failure shows in the sums
			}
		}
	}()
	for range rounds(2, 20) {
		// The stream is backed up in both directions at each fork.
		_, err := io.CopyN(received, out, 96<<10)
		require.NoError(t, err)
		fork := snapFork(t, parent, 1)[0]
		// New connections must not be caught by the resets of the old ones.
		errs := make(chan error)
		for range 8 {
			go func() { _, err := fork.FS().Stat("etc"); errs <- err }()
		}
		for range 8 {
			assert.NoError(t, <-errs)
		}
		require.NoError(t, fork.Close())
	}
	close(stop)
	_, err = io.Copy(received, out)
	require.NoError(t, err)
	require.NoError(t, cat.Wait())
	assert.Equal(t, sent.Sum(nil), received.Sum(nil))
}

func TestRestoresSurviveLoad(t *testing.T) {
	engine := open(t, bulkhead.Config{})
	box := create(t, engine, bulkhead.Spec{CPUs: 2})
	data := strings.Repeat(rand.Text(), 4<<10)
	snapWrite(t, box, "d", data)
	sum := fmt.Sprintf("%x d\n", sha256.Sum256([]byte(data)))
	// SHA-256 runs on vector registers, and each of dd's writes waits for the disk.
	_, err := box.Command(t.Context(), "sh", append([]string{"-c",
		`seq 1 1000000000 | dd of=/numbers bs=4K iflag=fullblock oflag=direct & while shasum -a 256 "$@"; do :; done >/sums`, "sh",
	}, slices.Repeat([]string{"d"}, 500)...)...).Background()
	require.NoError(t, err)

	counters := func() (all [4]int64) {
		ticks := regexp.MustCompile(`LOC: +(\d+) +(\d+)`).FindStringSubmatch(snapRead(t, box, "proc/interrupts"))
		require.NotNil(t, ticks)
		for i, name := range []string{"numbers", "sums"} {
			all[i], _ = strconv.ParseInt(ticks[1+i], 10, 64)
			if info, err := box.FS().Stat(name); err == nil {
				all[2+i] = info.Size()
			}
		}
		return all
	}
	// The first two are each vCPU's timer interrupts, and the rest the loads' output.
	progress := func(count int) {
		before := counters()
		snapAwait(t, fmt.Sprint("progress from ", before), func() bool {
			now := counters()
			for i := range count {
				if now[i] <= before[i] {
					return false
				}
			}
			return true
		})
	}
	progress(4)
	count := rounds(2, 100)
	if full() {
		count = 40
	}
	for round := range count {
		if round%2 == 1 {
			name := snapTake(t, engine, box)
			require.NoError(t, box.Rollback(t.Context(), name))
			require.NoError(t, engine.RemoveSnapshot(name))
		} else {
			require.NoError(t, box.Pause(t.Context()))
			next := snapFork(t, box, 1)[0]
			require.NoError(t, box.Close())
			box = next
		}
		progress(2)
		t.Log("restore", round+1)
	}
	progress(4)

	processes, err := box.Processes(t.Context())
	require.NoError(t, err)
	require.NoError(t, processes[0].Kill(t.Context()))
	require.Error(t, processes[0].Wait(t.Context()))
	sh(t, box, snapFromDisk)
	sums, numbers := snapRead(t, box, "sums")+"\n", snapRead(t, box, "numbers")
	assert.Empty(t, strings.ReplaceAll(sums, sum, ""))
	var want []byte
	for i := 1; len(want) < len(numbers); i++ {
		want = fmt.Appendln(want, i)
	}
	assert.True(t, string(want[:len(numbers)]) == numbers, "the disk holds what was written")
	t.Logf("%d sums and %d bytes on disk", len(sums)/len(sum), len(numbers))
}

func TestManyForksLiveAtOnce(t *testing.T) {
	parent := create(t, open(t, bulkhead.Config{}), bulkhead.Spec{})
	shell := snapStartShell(t, parent)
	shell.ask(t, parent, "word=alive")
	forks := snapFork(t, parent, rounds(3, 200))
	t.Log("forked", len(forks))
	for _, fork := range forks {
		assert.Equal(t, "alive", shell.ask(t, fork, "echo $word"))
	}
	var total int64
	for _, fork := range forks {
		assert.Equal(t, fork.ID(), snapRead(t, fork, "proc/sys/kernel/hostname"))
		total += snapHostMemory(t, fork, "smaps_rollup", "Pss")
	}
	t.Logf("%d copies, with a mean PSS of %d KiB", len(forks), total/int64(len(forks))>>10)
}

func TestForkKeepsMemoryAboveTheHole(t *testing.T) {
	engine := open(t, bulkhead.Config{})
	// Linux takes its first pages from the top, so anything past 3 GiB will do.
	box := create(t, engine, bulkhead.Spec{Memory: int64(rounds(3*gib+256*mib, 5*gib)), Cold: true})
	shell := snapStartShell(t, box)
	fill := "dd if=/dev/urandom bs=1M count=" + strconv.Itoa(rounds(1, 4)) + " of=/dev/shm/"
	const sum = "sha256sum /dev/shm/a /dev/shm/b"
	shell.ask(t, box, fill+"a")
	box = snapFork(t, box, 1)[0]
	shell.ask(t, box, fill+"b")
	want := shell.ask(t, box, sum)
	require.Regexp(t, `^[0-9a-f]{64} .*\n[0-9a-f]{64} `, want)
	require.Regexp(t, `zone +Normal\s+pages free +\d+(.|\n)*?managed +[1-9]`, snapRead(t, box, "proc/zoneinfo"))
	assert.Equal(t, want, shell.ask(t, snapFork(t, box, 1)[0], sum))
}
