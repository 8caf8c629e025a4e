package emulate

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	diskSize = 32 << 30
	// The ext4 label marks a disk as ours, and gives the version of its layout.
	labelPrefix = "bulkhead-emu-"
	diskLabel   = labelPrefix + "1"
	labelOffset = 1024 + 0x78 // s_volume_name, in fs/ext4/ext4.h
)

// openDisk returns the disk for /scratch: the named file, or else one in tmpDir
// that has no name.
func openDisk(ctx context.Context, path, tmpDir string) (*os.File, error) {
	if path != "" {
		disk, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
		if err != nil {
			return nil, fmt.Errorf("state disk: %w", err)
		}
		if err := claimStateDisk(ctx, disk); err != nil {
			disk.Close()
			return nil, fmt.Errorf("state disk %q: %w", path, err)
		}
		return disk, nil
	}
	disk, err := unnamedFile(tmpDir)
	if err != nil {
		return nil, fmt.Errorf("make the scratch disk: %w", err)
	}
	if err := format(ctx, disk, "^has_journal"); err != nil {
		disk.Close()
		return nil, fmt.Errorf("make the scratch disk: %w", err)
	}
	return disk, nil
}

func unnamedFile(dir string) (*os.File, error) {
	f, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if !errors.Is(err, unix.EOPNOTSUPP) {
		return f, err
	}
	// NFS, for one, has no O_TMPFILE.
	if f, err = os.CreateTemp(dir, "scratch"); err == nil {
		_ = os.Remove(f.Name())
	}
	return f, err
}

// claimStateDisk locks the file, and formats it only if it is empty.
func claimStateDisk(ctx context.Context, disk *os.File) error {
	if err := unix.Flock(int(disk.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return errors.New("another emulated host is using it; wait for that one or name another file")
	} else if err != nil {
		return os.NewSyscallError("flock", err)
	}
	info, err := disk.Stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return errors.New("it is not a regular file")
	}
	if info.Size() == 0 {
		if err := format(ctx, disk, "has_journal"); err != nil {
			return errors.Join(err, disk.Truncate(0))
		}
		return nil
	}
	raw := make([]byte, 16)
	_, _ = disk.ReadAt(raw, labelOffset) // a short file has no label
	switch label := string(bytes.TrimRight(raw, "\x00")); {
	case label == diskLabel:
		return nil
	case strings.HasPrefix(label, labelPrefix):
		return fmt.Errorf("its format is %q and this version reads %q; use a newer bulkhead-emulate", label, diskLabel)
	}
	return errors.New("bulkhead-emulate did not make it, so it was left alone; name a new or empty file")
}

func format(ctx context.Context, disk *os.File, journal string) error {
	if err := disk.Truncate(diskSize); err != nil {
		return err
	}
	// The file is all holes, so nothing needs zeroing.
	cmd, err := command(ctx, "mkfs.ext4", "-q", "-F", "-m", "0", "-L", diskLabel,
		"-O", journal+",^resize_inode,sparse_super2", "-E", "lazy_itable_init=1,lazy_journal_init=1", fdPath(3))
	if err != nil {
		return err
	}
	cmd.ExtraFiles = []*os.File{disk}
	_, err = output(cmd)
	return err
}
