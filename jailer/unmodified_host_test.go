//go:build host

package jailer_test

import (
	"debug/elf"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/jailer"
)

func startUnmodified(rules []jailer.Rule) func(jailer.Config) (*jailer.Process, error) {
	return func(c jailer.Config) (*jailer.Process, error) { return jailer.StartUnmodified(c, rules) }
}

// mostCalls lets a Go program start.
func mostCalls() (rules []jailer.Rule) {
	for n := range uintptr(unix.SYS_RSEQ) {
		if !slices.Contains([]uintptr{unix.SYS_SOCKET, unix.SYS_EXECVE, unix.SYS_EXECVEAT}, n) {
			rules = append(rules, jailer.Rule{Number: n})
		}
	}
	return rules
}

func executable(t *testing.T, code []byte, extra ...elf.ProgType) string {
	name := t.TempDir() + "/program"
	require.NoError(t, os.WriteFile(name, jailer.Executable(code, extra...), 0o711))
	return name
}

var exitWith7 = []byte{
	0xb8, unix.SYS_EXIT_GROUP, 0, 0, 0, // mov eax, exit_group
	0xbf, 7, 0, 0, 0, // mov edi, 7
	0x0f, 0x05, // syscall
}

func TestHostUnmodifiedProgramNeedsOnlyItsOwnCalls(t *testing.T) {
	c := probe(t)
	c.Program = executable(t, exitWith7)
	rounds := 5
	if soak {
		rounds = 500
	}
	for range rounds {
		exit, out := startWith(t, c, startUnmodified([]jailer.Rule{{Number: unix.SYS_EXIT_GROUP}})).finish()
		require.Equal(t, jailer.Exit{Code: 7}, exit, out)
	}
	startWith(t, c, startUnmodified([]jailer.Rule{{Number: unix.SYS_READ}})).isKilledByItsFilter()
}

func TestHostUnmodifiedProgramGetsTheWholeJail(t *testing.T) {
	stray := must(unix.Open(os.DevNull, unix.O_RDONLY, 0))
	defer unix.Close(stray)
	c := probe(t)
	c.Args, c.Files = words("plain", "echo"), []*os.File{open(t, os.DevNull)}
	j := startWith(t, c, startUnmodified(mostCalls()))
	j.answers()
	checkFromOutside(t, j.Pid(), c)
	assert.Equal(t, self+"\x00plain\x00echo\x00", read(t, "/proc/%d/cmdline", j.Pid()))
	j.succeeds()
}

func TestHostUnmodifiedProgramCannotExecuteAgain(t *testing.T) {
	c := probe(t)
	c.Files = []*os.File{open(t, self)}
	c.Args = words("plain", "syscall", unix.SYS_EXECVEAT, passed, 0, 0, 0, unix.AT_EMPTY_PATH)
	startWith(t, c, startUnmodified(mostCalls())).isKilledByItsFilter()

	// Nor can it fill the one descriptor that the filter leaves open to the helper.
	c.Args = words("plain", "syscall", unix.SYS_DUP2, passed, 512)
	_, out := startWith(t, c, startUnmodified(mostCalls())).finish()
	assert.Contains(t, out, "bad file descriptor")
}

func TestHostProgramsThatCannotRunAreRefusedWithTheCause(t *testing.T) {
	c := probe(t)
	c.Program = "/bin/bash"
	_, err := jailer.Start(c)
	assert.ErrorIs(t, err, jailer.ErrNotStatic)
	_, err = jailer.StartUnmodified(c, mostCalls())
	assert.ErrorIs(t, err, jailer.ErrNotStatic)

	c.Program = executable(t, exitWith7)
	require.NoError(t, os.Chmod(c.Program, 0o700))
	exit, out := startWith(t, c, startUnmodified(mostCalls())).finish()
	assert.Equal(t, 125, exit.Code)
	assert.Contains(t, out, "check that the program can run: permission denied")

	require.NoError(t, os.Chmod(c.Program, 0o600))
	_, err = jailer.Start(c)
	assert.ErrorIs(t, err, os.ErrPermission)
}
