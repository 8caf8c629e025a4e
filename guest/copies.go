package guest

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// A process cannot tell by itself that it has been copied, and so goes on drawing the
// same numbers as its twins. These are the two ways in which it can learn.
const (
	// generationFile holds a 32-bit counter, which AWS-LC maps and checks at each draw.
	generationFile = "/dev/sysgenid"
	hooksFolder    = "/etc/bulkhead/after-copy.d"
)

type generation struct {
	file  *os.File
	count uint32
}

func newGeneration() (generation, error) {
	file, err := os.OpenFile(generationFile, os.O_RDWR|os.O_CREATE, 0o444)
	return generation{file: file}, err
}

// advance must come before the workload thaws.
func (g *generation) advance() error {
	g.count++
	_, err := g.file.WriteAt(binary.NativeEndian.AppendUint32(nil, g.count), 0)
	return err
}

// runHooks runs the programs in hooksFolder, one after another in order of name.
func (t *processes) runHooks() error {
	hooks, err := os.ReadDir(hooksFolder)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) {
		return nil
	}
	if len(hooks) > 0 {
		err = errors.Join(err, t.systemd.join())
	}
	for _, hook := range hooks {
		name := path.Join(hooksFolder, hook.Name())
		if info, missing := os.Stat(name); missing != nil || !info.Mode().IsRegular() || info.Mode()&0o111 == 0 {
			continue
		}
		if err := t.runHook(name); err != nil {
			return fmt.Errorf("the hook %s: %w", name, err)
		}
	}
	return err
}

func (t *processes) runHook(name string) error {
	p, err := t.start(&protocol.Command{Args: []protocol.Text{protocol.Text(name)}}, protocol.Options{})
	if err != nil {
		return err
	}
	p.pump()
	<-p.finished
	t.forget(p)
	switch exit := p.describe().Exit; {
	case exit.Signal != 0:
		return fmt.Errorf("signal %d ended it", exit.Signal)
	case exit.Code != 0:
		return fmt.Errorf("exit status %d", exit.Code)
	}
	return nil
}
