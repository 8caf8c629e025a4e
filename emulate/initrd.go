package emulate

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Paths in the initial RAM disk.
const (
	initPath   = "/bulkhead-emulate-init"
	modulesDir = "/modules"
)

// makeInitrd returns an archive of this program and the early modules.
func makeInitrd(kernel hostKernel, v vendor) ([]byte, error) {
	self, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return nil, err
	}
	if err := checkStatic(self); err != nil {
		return nil, err
	}
	var archive cpio
	archive.add(initPath, unix.S_IFREG|0o755, self)
	archive.add(modulesDir, unix.S_IFDIR|0o755, nil)
	modules, err := os.ReadDir(kernel.early(v))
	if err != nil {
		return nil, fmt.Errorf("%w; remove %s to fetch it again", err, kernel)
	}
	for _, entry := range modules {
		module, err := os.ReadFile(filepath.Join(kernel.early(v), entry.Name()))
		if err != nil {
			return nil, err
		}
		archive.add(filepath.Join(modulesDir, entry.Name()), unix.S_IFREG|0o644, quickToLoad(module))
	}
	archive.add("TRAILER!!!", 0, nil)
	return archive.Bytes(), nil
}

// quickToLoad hides a module's signature and type information, whose checks are
// slow on the emulated CPU. apt has already verified the package.
func quickToLoad(module []byte) []byte {
	module = bytes.TrimSuffix(module, []byte("~Module signature appended~\n"))
	return bytes.ReplaceAll(module, []byte("\x00.BTF\x00"), []byte("\x00.btf\x00"))
}

func checkStatic(program []byte) error {
	f, err := elf.NewFile(bytes.NewReader(program))
	if err != nil {
		return err
	}
	for _, segment := range f.Progs {
		if segment.Type == elf.PT_INTERP {
			return errors.New("this program is also the host's init, so it must be static; build it with CGO_ENABLED=0")
		}
	}
	return nil
}

// cpio is an archive in the "newc" format of
// Documentation/driver-api/early-userspace/buffer-format.rst.
type cpio struct{ bytes.Buffer }

func (c *cpio) add(name string, mode int, data []byte) {
	c.WriteString("070701")
	// ino, mode, uid, gid, nlink, mtime, size, two device numbers, name size, checksum
	for _, field := range []int{0, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0} {
		fmt.Fprintf(c, "%08x", field)
	}
	for _, part := range [][]byte{[]byte(name + "\x00"), data} {
		c.Write(part)
		c.Write(make([]byte, -c.Len()&3))
	}
}
