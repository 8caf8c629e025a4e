package guest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// maxNamesFile is the largest /etc/hosts in which a copy finds its parent's name.
const maxNamesFile = 16 << 20

// writeNames replaces the root's files of names at a disk's first boot. From then on they are
// the user's, and a later boot only mends what a crash may have lost.
func writeNames(hostname string, network *protocol.Network) error {
	resolver := "127.0.0.1" // so that a lookup fails at once
	if network != nil {
		r := network.Resolver
		resolver = fmt.Sprintf("%d.%d.%d.%d", r[0], r[1], r[2], r[3])
	}
	own := "127.0.1.1\t" + hostname + "\n"
	files := [][2]string{
		{"/etc/hostname", hostname + "\n"},
		{"/etc/hosts", "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n" + own},
		{"/etc/resolv.conf", "nameserver " + resolver + "\n"},
	}
	if _, named := readNote(noteNamed); named {
		mendNames(files, hostname, own)
		return nil
	}
	if err := makeFolder("/etc"); err != nil {
		return err
	}
	for _, file := range files {
		if err := errors.Join(os.RemoveAll(file[0]), os.WriteFile(file[0], []byte(file[1]), 0o644)); err != nil {
			return err
		}
	}
	return writeNote(noteNamed, "")
}

// mendNames reports nothing, since neither a full disk nor the user's changes may stop a boot.
func mendNames(files [][2]string, hostname, ownLine string) {
	for _, file := range files {
		_ = editNames(file[0], func(old []byte) []byte {
			switch {
			case len(old) == 0, file[0] == "/etc/hostname":
				return []byte(file[1])
			case file[0] == "/etc/hosts" && !bytes.Contains(old, []byte(hostname)):
				return fmt.Appendf(nil, "%s\n%s", bytes.TrimSuffix(old, []byte("\n")), ownLine)
			}
			return old
		})
	}
}

// renameHost keeps whatever the workload has added to the files. It passes over one that the
// workload has removed, locked or mounted something on.
func renameHost(from, to string) error {
	for _, path := range []string{"/etc/hostname", "/etc/hosts"} {
		_ = editNames(path, func(old []byte) []byte { return bytes.ReplaceAll(old, []byte(from), []byte(to)) })
	}
	return unix.Sethostname([]byte(to))
}

// editNames writes in place. It stays off other mounts, whose server may be frozen.
func editNames(path string, edit func(old []byte) []byte) error {
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{
		Flags: unix.O_RDWR | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_XDEV,
	})
	if err != nil {
		return err
	}
	f := os.NewFile(uintptr(fd), path)
	defer f.Close()
	info, err := f.Stat()
	if err != nil || !info.Mode().IsRegular() || info.Size() > maxNamesFile {
		return errors.Join(err, unix.EINVAL)
	}
	old := make([]byte, info.Size())
	if _, err := io.ReadFull(f, old); err != nil {
		return err
	}
	text := edit(old)
	if bytes.Equal(text, old) {
		return nil
	}
	if _, err := f.WriteAt(text, 0); err != nil || len(text) >= len(old) {
		return err
	}
	return f.Truncate(int64(len(text)))
}
