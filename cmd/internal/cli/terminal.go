package cli

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/term"

	"github.com/bulkhead-vm/bulkhead"
)

// terminalSize returns that of the user's terminal, or the classic one.
func terminalSize() bulkhead.TerminalSize {
	for _, fd := range []int{syscall.Stdout, syscall.Stdin} {
		if columns, rows, err := term.GetSize(fd); err == nil && rows > 0 && columns > 0 {
			return bulkhead.TerminalSize{Rows: uint16(rows), Columns: uint16(columns)}
		}
	}
	return bulkhead.TerminalSize{Rows: 24, Columns: 80}
}

// rawTerminal hands every key to the guest, until restore.
func rawTerminal() (restore func(), err error) {
	if !term.IsTerminal(syscall.Stdin) {
		return func() {}, nil
	}
	saved, err := term.MakeRaw(syscall.Stdin)
	if err != nil {
		return nil, err
	}
	return func() { _ = term.Restore(syscall.Stdin, saved) }, nil // it fails only if the terminal is gone
}

// followSize calls resize whenever the terminal's size differs from size, until ctx ends.
func followSize(ctx context.Context, size bulkhead.TerminalSize, resize func(context.Context, bulkhead.TerminalSize) error) {
	changes := make(chan os.Signal, 1)
	signal.Notify(changes, syscall.SIGWINCH)
	defer signal.Stop(changes)
	for ctx.Err() == nil {
		if now := terminalSize(); now != size && resize(ctx, now) == nil {
			size = now
		}
		select {
		case <-changes:
		case <-ctx.Done():
		}
	}
}
