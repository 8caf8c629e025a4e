// Package keyfile keeps the key of a remote store.
package keyfile

import (
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
	"github.com/bulkhead-vm/bulkhead/internal/sys/text"
	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

// Size is a key's, in bytes.
const Size = 32

// File is where a key is kept.
type File struct {
	Path string
	// User owns it. Nil is the caller.
	User *account.User
}

// Read returns the key, or an error that wraps [io/fs.ErrNotExist].
func (f File) Read() ([]byte, error) {
	defer f.User.Act()()
	file, err := os.Open(f.Path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, 4096))
	if err != nil {
		return nil, err
	}
	key, err := hex.DecodeString(strings.TrimSpace(text.Decode(data)))
	if err != nil || len(key) != Size {
		return nil, fmt.Errorf("the key file %s must hold %d hexadecimal digits, and nothing else", f.Path, 2*Size)
	}
	return key, nil
}

// Make stores a key durably before it is used. If another process is first, its key stands.
func (f File) Make() ([]byte, error) {
	defer f.User.Act()()
	key := make([]byte, Size)
	_, _ = rand.Read(key) // it never fails
	if err := (wholefile.File{Path: f.Path, Existing: wholefile.Keep}).Write(fmt.Appendf(nil, "%x\n", key)); err != nil {
		return nil, err
	}
	return f.Read()
}
