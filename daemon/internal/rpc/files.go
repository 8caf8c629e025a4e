package rpc

import "time"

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
	Name        string            `json:"name"`
	Type        string            `json:"type"`
	Path        string            `json:"path"`
	Size        int64             `json:"size,string"`
	Mode        uint32            `json:"mode"`
	Permissions string            `json:"permissions"`
	Owner       string            `json:"owner"`
	Group       string            `json:"group"`
	Modified    time.Time         `json:"modifiedTime"`
	IsLink      bool              `json:"isSymlink,omitempty"`
	Target      string            `json:"symlinkTarget,omitempty"`
	Metadata    map[string]string `json:"metadata,omitempty"`
}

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
	Name     string            `json:"name"`
	Type     string            `json:"type"`
	Path     string            `json:"path"`
	Metadata map[string]string `json:"metadata,omitempty"`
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
