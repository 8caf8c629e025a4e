package helper

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/cgroups"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
)

// pools lists the cgroups in which this engine's jails may be.
func (s *server) pools() []string {
	if h := s.preparedNow(); h != nil && h.pool != nil && !slices.Contains(s.config.Pools, h.pool.Dir()) {
		return append([]string{h.pool.Dir()}, s.config.Pools...)
	}
	return s.config.Pools
}

func (s *server) adopt(_ *calls.Request, o orphan) (started, error) {
	if !s.config.Durable || o.PID <= 1 || o.PID > math.MaxInt32 {
		return started{}, fmt.Errorf("%w request: there is no such VMM to adopt", api.ErrInvalid)
	}
	j := &jail{outlives: true}
	err := s.findGroup(j, o.Group)
	if err == nil {
		err = j.follow(o.PID)
	}
	if err == nil {
		err = j.whileAlive(func() error { return s.checkOurs(j) })
	}
	if err == nil {
		err = s.giveFiles(j)
	}
	if err == nil {
		return s.keep(j, nil)
	}
	if usage, _ := j.usage(nil); errors.Is(err, errEnded) && usage.OOMKills > 0 {
		err = errors.Join(err, api.ErrHostMemory)
	}
	return started{}, errors.Join(err, j.release(true))
}

func (s *server) findGroup(j *jail, name string) (err error) {
	if name == "" {
		return nil
	}
	if !strings.HasPrefix(name, s.config.Owner+"-") || strings.Contains(name, "/") {
		return errEnded // as far as this engine is concerned
	}
	for _, pool := range s.pools() {
		j.group, err = cgroups.Reopen(pool + "/" + name)
		if !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, cgroups.ErrNotOurs) {
			return err
		}
	}
	return errEnded
}

// checkOurs keeps the caller from any process but its own VMMs. A number that has passed to
// another means that the VMM has ended.
func (s *server) checkOurs(j *jail) error {
	if j.group != nil {
		members, err := os.ReadFile(j.group.Path() + "/cgroup.procs")
		if errors.Is(err, fs.ErrNotExist) || err == nil && string(members) != fmt.Sprintln(j.pid) {
			return errEnded
		}
		return err
	}
	// Without cgroups, all that is known of a VMM is that its user is a jail's.
	var process unix.Stat_t
	if err := unix.Stat(j.proc(""), &process); err != nil {
		return os.NewSyscallError("stat", err)
	}
	place, err := os.ReadFile(j.proc("cgroup"))
	if err == nil && (!s.config.IDs.Contains(process.Uid) || bytes.Contains(place, []byte("/bulkhead-jails/"))) {
		return errEnded
	}
	return err
}

// giveFiles hands over the layers of a VMM that a root engine started. They have no name, so
// the state folder's own hand-over missed them. A file that only root could have opened came
// to the VMM from no other engine.
func (s *server) giveFiles(j *jail) error {
	front := s.config.Front
	if front == nil {
		return nil
	}
	// This names that process for good, whatever becomes of its number.
	var folder *os.File
	err := j.whileAlive(func() (err error) {
		folder, err = os.Open(j.proc("fd"))
		return err
	})
	defer folder.Close()
	if err != nil {
		return err
	}
	names, _ := folder.Readdirnames(0) // if it has ended, it has none
	for _, name := range names {
		fd, closed := unix.Openat(int(folder.Fd()), name, unix.O_PATH|unix.O_CLOEXEC, 0)
		if closed != nil {
			continue
		}
		var file unix.Stat_t
		if unix.Fstat(fd, &file) == nil && file.Mode == unix.S_IFREG|0o600 && file.Uid == 0 && file.Nlink == 0 {
			err = errors.Join(err, unix.Fchownat(fd, "", int(front.UID), int(front.GID), unix.AT_EMPTY_PATH))
		}
		_ = unix.Close(fd)
	}
	return err
}

func (s *server) reclaim(_ *calls.Request, keep []string) (calls.None, error) {
	kept := map[string]bool{}
	for _, name := range keep {
		kept[name] = true
	}
	// An adoption can start a VMM, which must not be taken for an earlier helper's.
	for _, j := range s.jails.All() {
		if j.group != nil {
			kept[filepath.Base(j.group.Path())] = true
		}
	}
	return calls.None{}, ReclaimGroups(s.config.Owner, s.pools(), kept)
}

// ReclaimGroups ends and removes the cgroups that owner made in the parents that
// it noted, apart from those whose names keep holds.
func ReclaimGroups(owner string, parents []string, keep map[string]bool) (err error) {
	for _, parent := range parents {
		entries, failure := os.ReadDir(parent)
		if failure != nil && !errors.Is(failure, fs.ErrNotExist) {
			err = errors.Join(err, failure)
		}
		for _, e := range entries {
			if path := filepath.Join(parent, e.Name()); strings.HasPrefix(e.Name(), owner+"-") && !keep[e.Name()] {
				err = errors.Join(err, removeGroup(path))
			}
		}
	}
	return err
}

func removeGroup(path string) error {
	group, err := cgroups.Reopen(path)
	if err == nil {
		err = group.Remove()
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("reclaim a cgroup: %w", err)
	}
	return nil
}
