package rpc

import (
	"cmp"
	"time"
	"unicode/utf8"
)

// The types of an [Entry]. A link has its target's, if it has a target.
const (
	TypeFile   = "FILE_TYPE_FILE"
	TypeFolder = "FILE_TYPE_DIRECTORY"
	TypeLink   = "FILE_TYPE_SYMLINK"
	TypeOther  = "FILE_TYPE_UNSPECIFIED"
)

// Path is a request that only names a file.
type Path struct {
	Text string `json:"path,omitempty"`
	// Raw is Bulkhead's addition, in place of a path that is not UTF-8.
	Raw []byte `json:"rawPath,omitempty"`
}

// NewPath takes a name of any bytes.
func NewPath(name string) Path {
	if raw := RawIfNeeded(name); raw != nil {
		return Path{Raw: raw}
	}
	return Path{Text: name}
}

// Exact undoes NewPath.
func (p Path) Exact() string { return cmp.Or(string(p.Raw), p.Text) }

// RawIfNeeded returns nil for text that JSON can carry as it is.
func RawIfNeeded(text string) []byte {
	if utf8.ValidString(text) {
		return nil
	}
	return []byte(text)
}

// MakeDir makes a folder and its parents.
type MakeDir struct {
	Path
	// Mode is Bulkhead's addition. The default is 0755.
	Mode uint32 `json:"mode,omitempty"`
}

// Move renames a file.
type Move struct {
	Source      string `json:"source"`
	Destination string `json:"destination"`
}

// ListDir lists a folder, and with a Depth over 1 those below it.
type ListDir struct {
	Path
	Depth uint32 `json:"depth,omitempty"`
}

// Entry describes a file.
type Entry struct {
	Name        string    `json:"name"`
	Type        string    `json:"type"`
	Path        string    `json:"path"`
	Size        int64     `json:"size,string"`
	Mode        uint32    `json:"mode"`
	Permissions string    `json:"permissions"`
	Owner       string    `json:"owner"`
	Group       string    `json:"group"`
	Modified    time.Time `json:"modifiedTime"`
	IsLink      bool      `json:"isSymlink,omitempty"`
	Target      string    `json:"symlinkTarget,omitempty"`
	// These are Bulkhead's additions, for a path or a target that is not UTF-8.
	RawPath   []byte `json:"rawPath,omitempty"`
	RawTarget []byte `json:"rawSymlinkTarget,omitempty"`
}

// ExactPath returns the path's own bytes.
func (e *Entry) ExactPath() string { return cmp.Or(string(e.RawPath), e.Path) }

// ExactTarget returns the target's own bytes.
func (e *Entry) ExactTarget() string { return cmp.Or(string(e.RawTarget), e.Target) }

// EntryReply describes the file that a request was about.
type EntryReply struct {
	Entry Entry `json:"entry"`
}

// Entries is a listing. A folder comes before what it holds.
type Entries struct {
	Entries []Entry `json:"entries,omitempty"`
}

// Written describes a file that was uploaded.
type Written struct {
	Name string `json:"name"`
	Type string `json:"type"`
	Path string `json:"path"`
}

// Watch asks for the changes in a folder.
type Watch struct {
	Path         string `json:"path,omitempty"`
	Recursive    bool   `json:"recursive,omitempty"`
	IncludeEntry bool   `json:"includeEntry,omitempty"`
	// NetworkMounts lifts a refusal that Bulkhead never makes.
	NetworkMounts bool `json:"allowNetworkMounts,omitempty"`
}

// Change is something that happened to a watched file.
type Change struct {
	Name  string `json:"name"`
	Type  string `json:"type"`
	Entry *Entry `json:"entry,omitempty"`
}

// WatchEvent is a part of the stream from a watch. It has one field set.
type WatchEvent struct {
	Start     *Empty  `json:"start,omitempty"`
	Change    *Change `json:"filesystem,omitempty"`
	KeepAlive *Empty  `json:"keepalive,omitempty"`
}

// Watcher names a watch that is polled.
type Watcher struct {
	ID string `json:"watcherId"`
}

// Changes is what a polled watch has seen since the last poll.
type Changes struct {
	Changes []Change `json:"events,omitempty"`
}
