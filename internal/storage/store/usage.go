package store

import (
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// eachFile visits the files of a folder that can be read. What is being removed meanwhile takes no space.
func (s *Store) eachFile(dir string, visit func(name string, stat *unix.Stat_t)) {
	defer s.User().Act()()
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		var stat unix.Stat_t
		if unix.Lstat(filepath.Join(dir, entry.Name()), &stat) == nil {
			visit(entry.Name(), &stat)
		}
	}
}

// OwnBytes returns the space that removing a folder of the store would free.
func (s *Store) OwnBytes(names ...string) (total int64) {
	s.eachFile(s.Path(names...), func(_ string, stat *unix.Stat_t) {
		if stat.Nlink == 1 {
			total += stat.Blocks * 512
		}
	})
	return total
}

// VolumeBytes returns the space that a volume takes.
func (s *Store) VolumeBytes(name string) int64 { return s.OwnBytes(volumesDir, name) }

// Bytes returns the space that a kept disk takes, beyond what it shares.
func (k *KeptDisk) Bytes() int64 { return k.store.OwnBytes(disksDir, k.Name) }

// BootCacheUse describes a boot cache.
type BootCacheUse struct {
	Name  string
	Bytes int64
	// InUse means that this process has it open, or that a snapshot or a sandbox has its files too.
	InUse bool
}

// BootCacheUses lists those that can be read.
func (s *Store) BootCacheUses() (all []BootCacheUse) {
	names, _ := s.List(BootCaches)
	for _, name := range slices.Sorted(slices.Values(names)) {
		use := BootCacheUse{Name: name}
		s.eachFile(s.Path(string(BootCaches), name), func(_ string, stat *unix.Stat_t) {
			s.holds.mu.Lock()
			defer s.holds.mu.Unlock()
			use.Bytes += stat.Blocks * 512
			use.InUse = use.InUse || stat.Nlink > 1 || s.holds.counts[inode{stat.Dev, stat.Ino}] > 0
		})
		all = append(all, use)
	}
	return all
}
