package cli

import (
	"errors"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func writing(text string, err error) func(io.Writer) error {
	return func(w io.Writer) error {
		_, failure := io.WriteString(w, text)
		return errors.Join(failure, err)
	}
}

func TestAnExportIsWholeOrNotThere(t *testing.T) {
	dir := t.TempDir()
	require.ErrorIs(t, writeWhole(dir+"/new", writing("part", io.ErrUnexpectedEOF)), io.ErrUnexpectedEOF)
	require.NoError(t, writeWhole(dir+"/file", writing("old", nil)))
	require.NoError(t, os.Symlink("file", dir+"/link"))
	require.NoError(t, writeWhole(dir+"/link", writing("whole", nil)))
	require.ErrorIs(t, writeWhole(dir+"/file", writing("part", io.ErrUnexpectedEOF)), io.ErrUnexpectedEOF)
	text, err := os.ReadFile(dir + "/file")
	require.NoError(t, err)
	require.Equal(t, "whole", string(text))
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Len(t, entries, 2)
	require.ErrorIs(t, writeWhole(dir, writing("", nil)), unix.EISDIR)
}

func TestAnExportGoesIntoAPipe(t *testing.T) {
	path := t.TempDir() + "/pipe"
	require.NoError(t, unix.Mkfifo(path, 0o600))
	reader, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	require.NoError(t, err)
	defer reader.Close()
	require.NoError(t, writeWhole(path, writing("whole", nil)))
	text, err := io.ReadAll(reader)
	require.NoError(t, err)
	require.Equal(t, "whole", string(text))
}

func TestATerminalGetsNoArchiveAndGivesNoPassword(t *testing.T) {
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	defer terminal.Close()
	require.ErrorContains(t, writeArchive(t.Context(), nil, "app", terminal), "-o")
	_, err = readPassword(t.Context(), terminal)
	require.ErrorContains(t, err, "terminal")
}

func TestAPasswordIsReadAsEditorsSaveIt(t *testing.T) {
	for _, text := range []string{"p w", "p w\n", "\ufeffp w\r\n\r\n"} {
		password, err := readPassword(t.Context(), strings.NewReader(text))
		require.NoError(t, err)
		require.Equal(t, "p w", password)
	}
	_, err := readPassword(t.Context(), strings.NewReader("\n"))
	require.Error(t, err)
}
