package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// fakeBusyBox builds a static program that lists its applets from a table, as BusyBox does.
func fakeBusyBox(t *testing.T, applets ...string) string {
	t.Helper()
	dir := t.TempDir()
	source := `package main
		import ("os"; "strings")
		var table = ` + strconv.Quote(strings.Join(applets, "\x00")+"\x00") + `
		func main() { os.Stdout.WriteString(strings.ReplaceAll(table, "\x00", "\n")) }`
	require.NoError(t, os.WriteFile(filepath.Join(dir, "fake.go"), []byte(source), 0o644))
	build := exec.Command("go", "build", "fake.go")
	build.Dir, build.Env = dir, append(os.Environ(), "CGO_ENABLED=0")
	out, err := build.CombinedOutput()
	require.NoError(t, err, "%s", out)
	return filepath.Join(dir, "fake")
}

func TestUnwantedAppletsLoseTheirNames(t *testing.T) {
	copied := filepath.Join(t.TempDir(), "busybox")
	left, err := prepare(fakeBusyBox(t, slices.Concat(needed, []string{"wc", "wget", "which"})...), copied, []string{"wget", "absent"})
	require.NoError(t, err)
	require.Equal(t, slices.Concat(needed, []string{"wc", "which"}), left)

	listed, err := exec.Command(copied).Output()
	require.NoError(t, err)
	require.Contains(t, string(listed), "\nwc\nwge/\nwhich\n")
}

func TestAnUnfitProgramIsRefused(t *testing.T) {
	small := fakeBusyBox(t, "awk", "sh")
	program, err := os.ReadFile(small)
	require.NoError(t, err)
	const machineOffset, aarch64 = 18, 183
	program[machineOffset] = aarch64
	foreign := filepath.Join(t.TempDir(), "foreign")
	require.NoError(t, os.WriteFile(foreign, program, 0o755))

	for path, want := range map[string]string{
		"absent":  "no such file",
		"main.go": "not an ELF program",
		"/bin/sh": "not static",
		foreign:   "built for EM_AARCH64",
		small:     `no applet "cat"`,
	} {
		_, err := prepare(path, filepath.Join(t.TempDir(), "busybox"), nil)
		require.ErrorContains(t, err, want, path)
	}
}

func TestAnAppletThatCannotBeRemovedStopsTheBuild(t *testing.T) {
	_, err := withoutApplets([]byte("compressed"), []string{"sh", "wget"}, []string{"wget"})
	require.ErrorContains(t, err, "cannot be found")

	_, err = withoutApplets([]byte("dd\x00df\x00"), []string{"dd", "df"}, []string{"df"})
	require.ErrorContains(t, err, "out of order")
}
