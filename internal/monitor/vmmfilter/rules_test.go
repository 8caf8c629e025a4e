package vmmfilter

import (
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/jailer"
)

// calls returns the distinct calls' names by number.
func calls() map[uintptr]string {
	names := map[uintptr]string{}
	for _, r := range Rules() {
		names[r.Number] = r.Name
	}
	return names
}

func TestAtMost35CallsAreAllowed(t *testing.T) {
	assert.LessOrEqual(t, len(calls()), 35)
}

func TestEveryRuleHasItsOwnNameAndAReason(t *testing.T) {
	numbers := map[string]uintptr{}
	for _, r := range Rules() {
		numbers[r.Name] = r.Number
		assert.Equal(t, calls()[r.Number], r.Name)
		assert.NotEmpty(t, r.Reason, r.Name)
	}
	assert.Len(t, numbers, len(calls()))
}

func TestSecurityPageStatesTheCountAndEveryCall(t *testing.T) {
	page, err := os.ReadFile("../../../docs/security.md")
	require.NoError(t, err)
	counts := regexp.MustCompile(`(\d+)\s+system\s+calls`).FindAllStringSubmatch(string(page), -1)
	require.NotEmpty(t, counts)
	for _, count := range counts {
		assert.Equal(t, fmt.Sprint(len(calls())), count[1], "docs/security.md says %q", count[0])
	}

	_, table, found := strings.Cut(string(page), "| Calls |")
	require.True(t, found)
	table, _, _ = strings.Cut(table, "\n\n")
	var listed []string
	for _, cell := range regexp.MustCompile(`\n\| (.*?) \|`).FindAllStringSubmatch(table, -1)[1:] {
		listed = append(listed, strings.Split(strings.ReplaceAll(cell[1], "`", ""), ", ")...)
	}
	assert.ElementsMatch(t, slices.Collect(maps.Values(calls())), listed)
}

func TestNothingOpensConnectsOrExecutes(t *testing.T) {
	for _, number := range []uintptr{
		unix.SYS_OPEN, unix.SYS_OPENAT, unix.SYS_OPENAT2, unix.SYS_CREAT, unix.SYS_OPEN_BY_HANDLE_AT, unix.SYS_OPEN_TREE,
		unix.SYS_SOCKET, unix.SYS_SOCKETPAIR, unix.SYS_CONNECT, unix.SYS_BIND, unix.SYS_LISTEN,
		unix.SYS_EXECVE, unix.SYS_EXECVEAT, unix.SYS_FORK, unix.SYS_VFORK, unix.SYS_CLONE3,
		// These reach the same ends by other ways.
		unix.SYS_IO_URING_SETUP, unix.SYS_IO_URING_ENTER, unix.SYS_PIDFD_GETFD, unix.SYS_PTRACE, unix.SYS_BPF,
		unix.SYS_MPROTECT, unix.SYS_PKEY_MPROTECT, unix.SYS_PERSONALITY, unix.SYS_SHMAT, unix.SYS_UNSHARE, unix.SYS_SETNS,
	} {
		assert.Empty(t, calls()[number], "call %d is allowed", number)
	}
}

func TestDangerousArgumentsArePinned(t *testing.T) {
	const notAThread = unix.CLONE_NEWNS | unix.CLONE_NEWUSER | unix.CLONE_NEWPID | unix.CLONE_NEWNET |
		unix.CLONE_NEWIPC | unix.CLONE_NEWUTS | unix.CLONE_NEWCGROUP | unix.CLONE_PARENT | unix.CLONE_VFORK
	pins := map[uintptr]struct {
		index int
		bits  uint64 // the filter must look at these
		safe  func(uint64) bool
	}{
		// From asm-generic/ioctl.h: bits 8 to 15 name the driver. 0xae is KVM's.
		unix.SYS_IOCTL: {1, 1<<32 - 1, func(v uint64) bool { return v>>8&0xff == 0xae || v == pagemapScan || v == unix.TUNSETOFFLOAD }},
		unix.SYS_CLONE: {0, 1<<32 - 1, func(v uint64) bool { return v&unix.CLONE_THREAD != 0 && v&notAThread == 0 }},
		unix.SYS_MMAP:  {2, unix.PROT_EXEC, func(v uint64) bool { return v&unix.PROT_EXEC == 0 }},
	}
	for _, r := range Rules() {
		pin, ok := pins[r.Number]
		if !ok {
			continue
		}
		i := slices.IndexFunc(r.Args, func(a jailer.Arg) bool {
			return a.Index == pin.index && (a.Mask == 0 || a.Mask&pin.bits == pin.bits)
		})
		require.NotEqual(t, -1, i, "%s leaves argument %d free", r.Name, pin.index)
		for _, v := range r.Args[i].Values {
			assert.True(t, pin.safe(v), "%s allows %#x", r.Name, v)
		}
	}
}
