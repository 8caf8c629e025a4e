// Package job is what an engine asks of the builder, the program that does a build's work on files
// inside a guest. A job is one line of JSON on the program's input, and any data follows it. The
// program is always of the engine's own release, so jobs have no version.
package job

// These are paths in a guest, outside its root.
const (
	// Program is the builder.
	Program = "/dev/.bulkhead/agent/builder"
	// Script is free for a step's here-document.
	Script = "/dev/.bulkhead/script"
	// Caches starts the paths at which the volumes of cache mounts are attached.
	Caches = "/dev/.bulkhead/cache-"
)

// Job has one field set.
type Job struct {
	// Select writes those files of the image, for another guest's Copy or Mount to read.
	Select *Selection `json:",omitempty"`
	// Mount prepares for a command.
	Mount *Mount `json:",omitempty"`

	// The rest write a layer, as an uncompressed tar.
	Copy    *Copy    `json:",omitempty"`
	MakeDir *MakeDir `json:",omitempty"`
	Changes *Changes `json:",omitempty"`
}

// Selection chooses files from a tree, as a Dockerfile's COPY and ADD do.
type Selection struct {
	Paths   []string
	Exclude []string
	// Literal turns wildcards off.
	Literal bool
	// KeepLinks takes a path that is a symbolic link as the link.
	KeepLinks bool
	// Parents keeps each path's folders, from its "/./" if it has one.
	Parents bool
	// Unpack takes the content of an archive in its place.
	Unpack bool
	// Disown gives root all but the content of archives.
	Disown bool
}

// Input says what the data is. With a Selection it is a tar to choose from, and otherwise the
// output of a Select.
type Input struct {
	Selection *Selection `json:",omitempty"`
}

// Copy puts its input in the image.
type Copy struct {
	Input
	// Dest is absolute. It is a folder if it ends in a slash.
	Dest         string
	Chown, Chmod string
}

// MakeDir makes the folders that Path lacks, for User.
type MakeDir struct{ Path, User string }

// Changes ends every other process, and writes what has been changed in the guest's root, less
// what the agent and the Mount jobs have added.
type Changes struct {
	// Whole writes the unchanged files too.
	Whole bool
	// Volumes is where the disk's earlier guests had volumes mounted.
	Volumes []string
}

// MountKind says what a mount shows.
type MountKind string

// The kinds of mount.
const (
	// Bind shows a copy of its Input.
	Bind MountKind = "bind"
	// Cache shows a folder of Volume, which starts as its Input if it has one.
	Cache MountKind = "cache"
	// Tmpfs starts empty.
	Tmpfs MountKind = "tmpfs"
	// Secret shows the job's data as a file in memory.
	Secret MountKind = "secret"
)

// Mount is one mount.
type Mount struct {
	Kind     MountKind
	Target   string
	ReadOnly bool
	Input    *Input `json:",omitempty"`
	Volume   string
	// These are a secret's, or those of a cache's top folder.
	UID, GID, Mode uint32
	// Size bounds a tmpfs, unless it is zero.
	Size int64
}
