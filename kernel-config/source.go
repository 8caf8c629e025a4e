package kernelconfig

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"sync"
	"syscall"
)

const (
	// preferredRelease is the one that the configuration is written for.
	preferredRelease = "6.12"
	distributionDir  = "/usr/src"
	// Linux, uncompressed, is under 2 GiB.
	maxSourceSize = 8 << 30
)

// source stays open from hashing to unpacking, so that a package upgrade in
// between cannot put one kernel under another's key.
type source struct {
	*os.File
	decompressor string // the program that tar will need, if any
}

func openSource(path string) (_ *source, err error) {
	if path == "" {
		if path, err = findSource(distributionDir); err != nil {
			return nil, err
		}
	}
	// Without O_NONBLOCK, opening a FIFO would hang.
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoSource, err)
	}
	decompressor, err := identify(f)
	if err != nil {
		f.Close()
		return nil, fmt.Errorf("%w: %q %w", ErrNoSource, path, err)
	}
	return &source{f, decompressor}, nil
}

func identify(f *os.File) (decompressor string, err error) {
	info, err := f.Stat()
	switch {
	case err != nil:
		return "", err
	case !info.Mode().IsRegular():
		return "", fmt.Errorf("is not a file; name a tarball such as linux-%s.tar.xz", preferredRelease)
	case info.Size() > maxSourceSize:
		return "", fmt.Errorf("is over the limit of %d GiB", maxSourceSize>>30)
	}
	head := make([]byte, 512)
	_, _ = f.ReadAt(head, 0) // a short file matches nothing
	for program, magic := range map[string]string{"gzip": "\x1f\x8b", "bzip2": "BZh", "xz": "\xfd7zXZ", "zstd": "\x28\xb5\x2f\xfd"} {
		if bytes.HasPrefix(head, []byte(magic)) {
			return program, nil
		}
	}
	if !bytes.HasPrefix(head[257:], []byte("ustar")) {
		return "", fmt.Errorf("is not a tarball; name one such as linux-%s.tar.xz", preferredRelease)
	}
	return "", nil
}

var sourceName = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^linux-source-((\d+)\.(\d+))[.\d]*\.tar(\.\w+)?$`) })

// findSource picks the preferred release, or else the newest.
func findSource(dir string) (string, error) {
	entries, _ := os.ReadDir(dir) // no folder is no source
	var best string
	var bestMajor, bestMinor int
	for _, entry := range entries {
		m := sourceName().FindStringSubmatch(entry.Name())
		if m == nil {
			continue
		}
		path := filepath.Join(dir, entry.Name())
		if m[1] == preferredRelease {
			return path, nil
		}
		major, _ := strconv.Atoi(m[2])
		minor, _ := strconv.Atoi(m[3])
		if cmp.Or(cmp.Compare(major, bestMajor), cmp.Compare(minor, bestMinor)) >= 0 {
			best, bestMajor, bestMinor = path, major, minor
		}
	}
	if best == "" {
		return "", fmt.Errorf("%w in %s; install the package linux-source-%s or linux-source, or name a tarball",
			ErrNoSource, dir, preferredRelease)
	}
	return best, nil
}
