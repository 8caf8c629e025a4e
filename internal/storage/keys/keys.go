// Package keys keeps the daemon's API keys, one file for each, and only as hashes.
// It trusts its folder. Every check reads the file, so a change holds at once.
package keys

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

const (
	version = 1
	// prefix, with hex after it, is what E2B's SDKs expect of a key.
	prefix      = "e2b_"
	secretBytes = 32
	maxName     = 32
	extension   = ".json"
)

// ErrUnknown means that there is no such key.
var ErrUnknown = errors.New("no such API key")

// Quota bounds what a key may hold at once. Suspended sandboxes count.
type Quota struct {
	Sandboxes int64 `json:"sandboxes"`
	CPUs      int64 `json:"cpus"`
	// Memory is in bytes, and so is Disk, which counts sandboxes' disks, volumes, snapshots and images.
	Memory    int64 `json:"memory"`
	Disk      int64 `json:"disk"`
	Snapshots int64 `json:"snapshots"`
	// Rate is in requests a second. A burst may use two seconds' worth.
	Rate int64 `json:"rate"`
}

// DefaultQuota suits one team on a large host.
var DefaultQuota = Quota{Sandboxes: 100, CPUs: 200, Memory: 64 << 30, Disk: 1 << 40, Snapshots: 1000, Rate: 500}

// Key describes a key. What it owns is filed under its name.
type Key struct {
	Name    string    `json:"name"`
	Created time.Time `json:"created"`
	Quota   Quota     `json:"quota"`
	// ID tells it from an earlier key of that name. The first release's keys have none.
	ID string `json:"id,omitempty"`
	// Images names the private images that it may use. A name may end in *.
	Images []string `json:"images,omitempty"`
	// Pushes names, in the same way, those that it may push.
	Pushes []string `json:"pushes,omitempty"`
}

type file struct {
	Version int `json:"version"`
	Key
	// The secret is random, so a slow hash would add nothing.
	SHA256 string `json:"sha256"`
}

// Dir is a folder of keys. It is made with the first.
type Dir struct {
	Path string
	user *account.User
}

// In returns the keys of a state folder that belongs to user, or with nil to the caller.
func In(stateDir string, user *account.User) Dir { return Dir{filepath.Join(stateDir, "keys"), user} }

func validName(name string) bool {
	return name != "" && len(name) <= maxName && name[0] != '-' && strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789-") == ""
}

func (d Dir) path(name string) string { return filepath.Join(d.Path, name+extension) }

func hash(secret string) string {
	sum := sha256.Sum256([]byte(secret))
	return hex.EncodeToString(sum[:])
}

// Create makes a key, and returns its secret, which cannot be had again.
func (d Dir) Create(name string, q Quota, images ...string) (secret string, err error) {
	return d.Add(Key{Name: name, Quota: q, Images: images})
}

// Add is Create of a key with any grants. It sets the key's ID and time itself.
func (d Dir) Add(key Key) (secret string, err error) {
	name, q := key.Name, key.Quota
	if !validName(name) {
		return "", fmt.Errorf("key name %.40q: use up to %d lower-case letters, digits and dashes", name, maxName)
	}
	if min(q.Sandboxes, q.CPUs, q.Memory, q.Disk, q.Snapshots) < 0 || q.Rate < 1 || q.Rate > 1e6 {
		return "", errors.New("a quota cannot be negative, and the rate is from 1 to 1,000,000")
	}
	if err := errors.Join(checkGrants(key.Images), checkGrants(key.Pushes)); err != nil {
		return "", err
	}
	random := make([]byte, secretBytes)
	_, _ = rand.Read(random) // it never fails
	secret = prefix + hex.EncodeToString(append(random, name...))
	key.Created, key.ID = time.Now().UTC(), rand.Text()
	if err := d.write(d.path(name), file{version, key, hash(secret)}, wholefile.Refuse); errors.Is(err, fs.ErrExist) {
		return "", fmt.Errorf("key %q already exists", name)
	} else if err != nil {
		return "", err
	}
	return secret, nil
}

func (d Dir) write(path string, content any, existing wholefile.Existing) error {
	defer d.user.Act()()
	if err := os.MkdirAll(d.Path, 0o700); err != nil {
		return err
	}
	data, err := json.Marshal(content)
	if err != nil {
		return err
	}
	return wholefile.File{Path: path, Existing: existing}.Write(append(data, '\n'))
}

func (d Dir) read(name string) (f file, err error) {
	defer d.user.Act()()
	if !validName(name) {
		return f, ErrUnknown
	}
	data, err := os.ReadFile(d.path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return f, ErrUnknown
	} else if err != nil {
		return f, err
	}
	if json.Unmarshal(data, &f) != nil || f.Version != version || f.Name != name {
		return file{}, fmt.Errorf("key %q is damaged, or from a later release; remove it and make it again", name)
	}
	return f, nil
}

// Check returns the key that has this secret, or [ErrUnknown].
func (d Dir) Check(secret string) (Key, error) {
	raw, err := hex.DecodeString(strings.TrimPrefix(secret, prefix))
	if err != nil || len(raw) <= secretBytes {
		return Key{}, ErrUnknown
	}
	f, err := d.read(string(raw[secretBytes:]))
	if err != nil {
		return Key{}, err
	}
	if subtle.ConstantTimeCompare([]byte(hash(secret)), []byte(f.SHA256)) != 1 {
		return Key{}, ErrUnknown
	}
	return f.Key, nil
}

// Get returns the key of that name, or [ErrUnknown].
func (d Dir) Get(name string) (Key, error) {
	f, err := d.read(name)
	return f.Key, err
}

// List returns the keys by name. If some cannot be read, it returns the others
// along with the error.
func (d Dir) List() (all []Key, err error) {
	defer d.user.Act()()
	entries, err := os.ReadDir(d.Path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if key, failure := d.Get(strings.TrimSuffix(entry.Name(), extension)); failure == nil {
			all = append(all, key)
		} else if !errors.Is(failure, ErrUnknown) {
			err = errors.Join(err, failure)
		}
	}
	return all, err
}

// Remove removes a key.
func (d Dir) Remove(name string) error {
	defer d.user.Act()()
	err := fs.ErrNotExist
	if validName(name) {
		err = os.Remove(d.path(name))
		_ = os.Remove(d.imagesPath(name)) // it may have used none
	}
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: %.40q", ErrUnknown, name)
	} else if err != nil {
		return err
	}
	return wholefile.SyncFolder(d.Path)
}
