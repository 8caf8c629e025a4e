package api

import (
	"fmt"
	"syscall"
)

// TerminalSize is the size of a terminal.
type TerminalSize struct {
	Rows    uint16 `json:"rows"`
	Columns uint16 `json:"columns"`
}

// ExitError says that a command ran and failed.
type ExitError struct {
	// Code is the exit status, or as in a shell 128 plus the signal.
	Code int
	// Signal is the signal that ended the command, or 0.
	Signal syscall.Signal
	// OutOfMemory is set if the guest killed a process for want of memory while
	// the command ran.
	OutOfMemory bool
	// Stderr is set by Cmd.Output.
	Stderr []byte
}

func (e *ExitError) Error() string {
	text := fmt.Sprintf("exit status %d", e.Code)
	if e.Signal != 0 {
		text = "signal: " + e.Signal.String()
	}
	if e.OutOfMemory {
		text += " (the guest ran out of memory)"
	}
	return text
}

// CopyOptions says what a copy in leaves out, and who hears of its progress.
type CopyOptions struct {
	// Exclude holds patterns like the lines of a .gitignore at the top of the copy. They win over any file's.
	Exclude []string
	// Gitignore heeds the .gitignore files in the copy and above it in its repository, and .git/info/exclude.
	Gitignore bool
	// Progress hears the totals that have been sent so far.
	Progress func(files, bytes int64)
}

// CopyLimits bounds what a copy out takes from a guest.
type CopyLimits struct {
	// Bytes counts content and names. The default is 16 GiB.
	Bytes int64
	// Entries counts files, folders and links. The default is a million.
	Entries int64
	// KeepLinks lets a link arrive though it leads out of the copy. Whoever then follows
	// it reads or writes a file of the host's that the guest chose.
	KeepLinks bool
	// LeftOut hears of each link that does not arrive. The default logs a warning.
	LeftOut func(name, target string)
}
