package kernelconfig

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
)

// narrowInodes makes the one change to Linux's source. An overlay over two file systems can pass
// for one by marking an inode's layer in the top bits of its number. A number that large is
// EOVERFLOW to a 32-bit program, and loses its low bits in JavaScript, so the mark moves down to bit 31.
func (t *tree) narrowInodes() error {
	const (
		file    = "fs/overlayfs/super.c"
		markers = "ofs->xino_mode = ilog2(ofs->numfs - 1) + "
	)
	path := filepath.Join(t.dir, file)
	source, err := os.ReadFile(path)
	if err != nil || bytes.Count(source, []byte(markers+"2;")) != 1 {
		return fmt.Errorf("%w: %s does not number inodes as expected; use the source of Linux %s", ErrOptionsLost, file, preferredRelease)
	}
	return os.WriteFile(path, bytes.Replace(source, []byte(markers+"2;"), []byte(markers+"34;"), 1), 0o644)
}
