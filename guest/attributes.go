package guest

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// addDetails leaves out what it cannot read, since the file may just have gone.
func addDetails(entry *protocol.Entry, path, prefix string) {
	if entry.Mode&fs.ModeSymlink != 0 {
		resolved, _ := filepath.EvalSymlinks(path)
		entry.Resolved = protocol.Text(resolved)
	}
	left := protocol.MaxAttributes
	for _, name := range attributeNames(path, prefix) {
		value := readSized(func(buf []byte) (int, error) { return unix.Getxattr(path, prefix+name, buf) })
		left -= len(name) + len(value)
		if left < 0 {
			return
		}
		if value == nil || !utf8.ValidString(name) || !utf8.Valid(value) {
			continue
		}
		if entry.Attributes == nil {
			entry.Attributes = map[string]string{}
		}
		entry.Attributes[name] = string(value)
	}
}

// attributeNames returns those that start with prefix, without it.
func attributeNames(path, prefix string) (names []string) {
	list := readSized(func(buf []byte) (int, error) { return unix.Listxattr(path, buf) })
	for full := range strings.SplitSeq(string(list), "\x00") {
		if name, ok := strings.CutPrefix(full, prefix); ok {
			names = append(names, name)
		}
	}
	return names
}

// readSized makes a call that says how much room it needs. It returns nil if that fails.
func readSized(call func(buf []byte) (int, error)) []byte {
	size, err := call(nil)
	if err != nil {
		return nil
	}
	buf := make([]byte, size)
	if size == 0 {
		return buf
	}
	if size, err = call(buf); err != nil {
		return nil
	}
	return buf[:size]
}

// setAttributes replaces all that have the options' prefix.
func setAttributes(path string, o protocol.Options) error {
	if o.AttributePrefix == "" {
		return nil
	}
	for _, name := range attributeNames(path, o.AttributePrefix) {
		if err := unix.Removexattr(path, o.AttributePrefix+name); err != nil && !errors.Is(err, unix.ENODATA) {
			return os.NewSyscallError("removexattr", err)
		}
	}
	for name, value := range o.Attributes {
		if err := unix.Setxattr(path, o.AttributePrefix+name, []byte(value), 0); err != nil {
			return os.NewSyscallError("setxattr", err)
		}
	}
	return nil
}
