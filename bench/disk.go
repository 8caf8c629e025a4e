package bench

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
)

// measureDisk creates with the state folder in the host's page cache, and with it read afresh.
func measureDisk(s *session) error {
	if s.report.Machine.StateInMemory {
		s.report.note("Cold reads were not measured, since the state folder is in memory.")
		return nil
	}
	engine, err := s.open(false, bulkhead.Upstream{})
	if err != nil {
		return err
	}
	create := func(cache string) trial {
		return trial{"disk/create/" + cache, "ms", func(m *sample) error {
			if cache == "cold" {
				if err := evict(s.options.Config.StateDir); err != nil {
					return err
				}
			}
			ctx := m.start()
			box, err := engine.Create(ctx, s.spec(guestMiB))
			if err != nil {
				return err
			}
			at, err := greet(ctx, sandbox{box}, echo)
			m.stop("command", at)
			kib, unread := readNumber(fmt.Sprintf("/proc/%d/smaps_rollup", box.Info().PID), "\nAnonymous:")
			m.also("disk/private/"+cache, "MiB", float64(kib)/1024)
			return errors.Join(err, unread, box.Close())
		}}
	}
	// The first fills the cache for the second.
	return s.sample(create("cold"), create("warm"))
}

// evict drops a folder's files from the page cache, as far as nothing maps them.
func evict(dir string) error {
	return filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		f, err := os.Open(path)
		if err != nil {
			return err
		}
		defer f.Close()
		if err := f.Sync(); err != nil {
			return err
		}
		return unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)
	})
}
