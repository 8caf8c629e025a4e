// Package builder is the program that does a build's work on files inside a guest: mounts for a
// command, copies, and the layer of what has changed. It needs nothing of the image, so it works in
// an empty one. It is apart from the agent, which every sandbox pays for.
//
// It trusts the engine's jobs. The engine trusts none of its output, since a step is root in the same guest.
package builder

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/builder/files"
	"github.com/bulkhead-vm/bulkhead/guest/builder/job"
)

// ownPaths matches where the trees are mounted, which means nothing to a user.
var ownPaths = regexp.MustCompile(`(` + regexp.QuoteMeta(workFolder) + `/disk|` + regexp.QuoteMeta(workFolder) + `)/(tree|lower)[0-9]*/`)

// Main does the job on its standard input.
func Main() error {
	// Its jobs would wreck any other system.
	if self, _ := os.Executable(); self != job.Program {
		return errors.New("this program is part of a build's sandboxes, and is not meant to be run by hand")
	}
	unix.Umask(0o022)
	in, out := bufio.NewReaderSize(os.Stdin, 256<<10), bufio.NewWriterSize(os.Stdout, 256<<10)
	line, err := in.ReadBytes('\n')
	if err != nil {
		return fmt.Errorf("read the job: %w", err)
	}
	var j job.Job
	if err := json.Unmarshal(line, &j); err != nil {
		return fmt.Errorf("read the job: %w", err)
	}
	if err := do(&j, in, out); err != nil {
		if errors.Is(err, unix.ENOSPC) {
			err = fmt.Errorf("%w; give the build a larger disk", err)
		}
		return errors.New(ownPaths.ReplaceAllLiteralString(err.Error(), "/"))
	}
	// The source may yet fail, and the engine must hear of that before this succeeds.
	if _, err := io.Copy(io.Discard, in); err != nil {
		return err
	}
	return out.Flush()
}

func do(j *job.Job, in io.Reader, out io.Writer) error {
	if j.Changes != nil {
		if err := endOtherProcesses(); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(workFolder, 0o700); err != nil {
		return err
	}
	switch {
	case j.Mount != nil:
		return mountForCommand(j.Mount, in)
	case j.Changes != nil:
		return writeChanges(j.Changes, out)
	case j.Select != nil:
		image, err := mountImage()
		if err != nil {
			return err
		}
		return files.Select(out, image, *j.Select)
	case j.Copy != nil:
		return changeImage(out, func(root string) error { return copyInto(root, j.Copy, in) })
	case j.MakeDir != nil:
		return changeImage(out, func(root string) error {
			owner, _ := files.FindOwner(root, j.MakeDir.User) // a later step may add the user, and until then root owns it
			return files.Placement{Root: root, Dest: j.MakeDir.Path, Owner: owner}.MakeFolder()
		})
	}
	return errors.New("unknown job")
}

func copyInto(root string, c *job.Copy, in io.Reader) (err error) {
	to := files.Placement{Root: root, Dest: c.Dest}
	if to.Owner, err = files.FindOwner(root, c.Chown); err != nil {
		return err
	}
	if to.Mode, err = files.ParseMode(c.Chmod); err != nil {
		return err
	}
	return receive(to, c.Input, in)
}

// receive places a job's data.
func receive(to files.Placement, input job.Input, in io.Reader) error {
	if input.Selection == nil {
		return to.Place(in)
	}
	source, err := newFolderOnDisk()
	if err != nil {
		return err
	}
	if err := files.Extract(in, source); err != nil {
		return err
	}
	chosen, choosing := io.Pipe()
	defer chosen.Close()
	failure := make(chan error, 1)
	go func() {
		err := files.Select(choosing, source, *input.Selection)
		failure <- err
		choosing.CloseWithError(err)
	}()
	err = to.Place(chosen)
	if err == nil {
		return <-failure
	}
	select {
	case cause := <-failure:
		if cause != nil {
			return cause
		}
	default:
	}
	return err
}
