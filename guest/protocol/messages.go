package protocol

import (
	"encoding/base64"
	"errors"
	"io/fs"
	"strconv"
	"syscall"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
)

// Text is a string of any bytes, which JSON alone would not keep.
type Text string

// MarshalText encodes t as base64.
func (t Text) MarshalText() ([]byte, error) {
	return base64.StdEncoding.AppendEncode(nil, []byte(t)), nil
}

// UnmarshalText decodes base64.
func (t *Text) UnmarshalText(text []byte) error {
	raw, err := base64.StdEncoding.AppendDecode(nil, text)
	*t = Text(raw)
	return err
}

// Convert turns strings into Texts, or back.
func Convert[To, From ~string](from []From) (to []To) {
	for _, s := range from {
		to = append(to, To(s))
	}
	return to
}

// Setup is what the agent reads from SetupPort. It answers with a Reply that has
// its Version, once it takes requests.
type Setup struct {
	// RootType is the file system of the second disk. The third is ext4, and
	// the volumes follow.
	RootType string
	// RootVersion is empty for a root that can never change. Otherwise it changes with the root.
	RootVersion string   `json:",omitempty"`
	Volumes     []Volume `json:",omitempty"`
	Network     *Network `json:",omitempty"`
	Identity    Identity
}

// EngineFolders are where container engines keep their layers, below /var/lib. Linux takes no overlay
// as the upper layer of another, so each is a folder at the top of the writable disk itself.
var EngineFolders = []string{"docker", "containerd", "containers", "buildkit"}

// Volume is an ext4 disk to mount.
type Volume struct {
	Path     Text
	ReadOnly bool
}

// Network sets up the guest's one interface.
type Network struct {
	Address, Gateway, Resolver [4]byte
	PrefixBits                 int
}

// Identity is what no two guests may share, and what a copy must learn anew.
type Identity struct {
	Hostname string
	Seed     []byte
	// UnixNano is the time, or 0 to leave the clock alone.
	UnixNano int64
	// CA is a certificate for the guest's programs to trust, as PEM.
	CA string `json:",omitempty"`
}

// TrustBundle is the guest's file of its own root certificates and the CA.
const TrustBundle = "/etc/bulkhead-ca-bundle.pem"

// Op names a request. Each gets a Reply first; its comment says what follows.
type Op string

// The requests.
const (
	// OpFreeze stops the workload, and holds back new processes, until OpThaw,
	// which first takes on Identity if there is one, and then runs the hooks of a copy. From version 4
	// it also mounts Volumes, in a guest that was booted with their disks blank.
	OpFreeze Op = "freeze"
	OpThaw   Op = "thaw"
	// OpSync writes out every file system.
	OpSync Op = "sync"
	// OpFinish ends the workload and leaves the volumes clean.
	OpFinish Op = "finish"
	// OpUsage replies with Usage.
	OpUsage Op = "usage"

	// OpStart starts Command, and OpAttach joins Process. Each replies with the
	// Process. Data and End then go to its input, while Data and Stderr come
	// back, and last a Reply with Exit. A process outlives the connection.
	OpStart  Op = "start"
	OpAttach Op = "attach"
	// OpLog is as OpAttach, but sends the output that has been kept and takes none of it away. With All it goes on
	// until the process ends. Its Exit is empty.
	OpLog Op = "log"
	// OpInput writes Input to Process, and closes its input if All is set.
	OpInput Op = "input"
	// OpSignal sends Signal to Process, or with All to its group. OpKill ends
	// all that it started.
	OpSignal Op = "signal"
	OpKill   Op = "kill"
	// OpResize gives Process's terminal the size Terminal.
	OpResize Op = "resize"
	// OpProcesses sends a Reply for each Process, then one without.
	OpProcesses Op = "processes"

	// OpStat and OpLstat reply with the Entry at Path.
	OpStat  Op = "stat"
	OpLstat Op = "lstat"
	// OpList sends a Reply for each Entry in Path, then one without.
	OpList Op = "list"
	// OpRead replies with the Entry, then sends its content from Offset.
	OpRead Op = "read"
	// OpWrite takes Data up to an End before its Reply, and only then replaces
	// Path. The file gets Mode and belongs to User.
	OpWrite Op = "write"
	// OpMkdir makes Path with Mode for User, and with All its parents.
	OpMkdir Op = "mkdir"
	// OpRename renames Path to To.
	OpRename Op = "rename"
	// OpRemove removes Path, and with All what it holds.
	OpRemove Op = "remove"
	// OpWatch sends a Reply for each Event in Path, and with All below it. It answers an End
	// with an Event of the kind EventMark, once it has sent all that happened before.
	OpWatch Op = "watch"
	// OpPack sends the tree at Path, and OpUnpack takes one before its Reply, for
	// User. See package tree.
	OpPack   Op = "pack"
	OpUnpack Op = "unpack"

	// OpPrepare gives the root what package e2b's Prepare does.
	OpPrepare Op = "prepare"

	// OpDial connects to Port at the first of Addresses that answers. After the
	// Reply the connection carries that stream, with no frames.
	OpDial Op = "dial"
)

// Request is a connection's first message. Op says which fields count.
type Request struct {
	Op       Op
	Identity *Identity `json:",omitempty"`
	Volumes  []Volume  `json:",omitempty"`

	Command  *Command  `json:",omitempty"`
	Process  uint64    `json:",omitempty"`
	Signal   int       `json:",omitempty"`
	Terminal *Terminal `json:",omitempty"`
	Input    []byte    `json:",omitempty"`

	Path   Text        `json:",omitempty"`
	To     Text        `json:",omitempty"`
	User   Text        `json:",omitempty"`
	Mode   fs.FileMode `json:",omitempty"`
	Offset int64       `json:",omitempty"`
	All    bool        `json:",omitempty"`

	Addresses [][]byte `json:",omitempty"`
	Port      uint16   `json:",omitempty"`

	Options Options `json:",omitzero"`
}

// Options have a request served as E2B's envd would serve it.
type Options struct {
	// Login gives a command USER and LOGNAME, and its PATH in a form that outlasts /etc/profile.
	Login bool `json:",omitempty"`
	// UntilClosed holds back a command's Exit until its pipes have closed, or it is told to end.
	UntilClosed bool `json:",omitempty"`
	// InPlace has OpWrite write to the file that is there. A write that fails leaves a part.
	InPlace bool `json:",omitempty"`
	// AttributePrefix gives each Entry of OpStat, OpLstat and OpList its Details, with the
	// extended attributes that start so. A write in place replaces those with Attributes.
	AttributePrefix string            `json:",omitempty"`
	Attributes      map[string]string `json:",omitempty"`
}

// Command is a process to start.
type Command struct {
	Args []Text
	Env  []Text `json:",omitempty"`
	Dir  Text   `json:",omitempty"`
	// MakeDir creates Dir if it is missing.
	MakeDir  bool      `json:",omitempty"`
	User     Text      `json:",omitempty"`
	Terminal *Terminal `json:",omitempty"`
	// Stdin gives it a pipe in place of /dev/null.
	Stdin bool `json:",omitempty"`
	// Detach ends the connection after the first Reply.
	Detach bool `json:",omitempty"`
	Label  Text `json:",omitempty"`
}

// Terminal is a terminal's size.
type Terminal struct{ Rows, Columns uint16 }

// Reply is every message from the agent, and every entry of a tree.
type Reply struct {
	Error   *Error `json:",omitempty"`
	Version int    `json:",omitempty"`
	// Took is how long the agent had run when it answered its Setup.
	Took    time.Duration `json:",omitempty"`
	Process *Process      `json:",omitempty"`
	Exit    *Exit         `json:",omitempty"`
	Entry   *Entry        `json:",omitempty"`
	Event   *Event        `json:",omitempty"`
	Usage   *Usage        `json:",omitempty"`
}

// Process describes a process that the agent started.
type Process struct {
	ID  uint64
	PID int
	// The rest is for OpProcesses.
	Args     []Text `json:",omitempty"`
	Label    Text   `json:",omitempty"`
	Terminal bool   `json:",omitempty"`
	Exit     *Exit  `json:",omitempty"`
}

// Exit says how a process ended.
type Exit struct {
	Code   int  `json:",omitempty"`
	Signal int  `json:",omitempty"`
	OOM    bool `json:",omitempty"`
}

// Err returns an [*api.ExitError], or nil for a success.
func (exit *Exit) Err() error {
	if exit.Code == 0 && exit.Signal == 0 {
		return nil
	}
	// A hostile guest must not be able to make a failure read as 0.
	e := &api.ExitError{Code: min(max(exit.Code, 1), 255), OutOfMemory: exit.OOM}
	if exit.Signal != 0 {
		e.Signal = syscall.Signal(min(max(exit.Signal, 1), 64))
		e.Code = 128 + int(e.Signal)
	}
	return e
}

// Entry describes a file.
type Entry struct {
	Name          Text
	Mode          fs.FileMode
	Size          int64  `json:",omitempty"`
	Seconds, Nano int64  `json:",omitempty"`
	UID, GID      uint32 `json:",omitempty"`
	// Target is a symbolic link's. In a tree, a regular file with a Target is a
	// hard link to the earlier entry of that name.
	Target Text `json:",omitempty"`
	Details
}

// MaxAttributes bounds the bytes of an entry's attributes. Any beyond it are left out.
const MaxAttributes = 16 << 10

// Details is what an Entry has only if it is asked for.
type Details struct {
	// Resolved is the absolute path that a link leads to, if it leads anywhere.
	Resolved Text `json:",omitempty"`
	// Attributes are named without their prefix. Any that is not UTF-8 is left out.
	Attributes map[string]string `json:",omitempty"`
}

// Bytes returns about how much memory d takes.
func (d *Details) Bytes() int {
	const perAttribute = 64
	size := len(d.Resolved)
	for name, value := range d.Attributes {
		size += len(name) + len(value) + perAttribute
	}
	return size
}

// EventMark is the kind of an Event that is no change.
const EventMark = "mark"

// Event is a change to the file Name, below the watched folder.
type Event struct {
	Name Text
	// Kind is "create", "write", "remove", "rename" or "chmod".
	Kind string
}

// Usage is what the guest says of its own memory and writable disk, in bytes.
type Usage struct{ MemoryUsed, MemoryTotal, DiskUsed, DiskTotal uint64 }

// Error is a failure in the guest.
type Error struct {
	Message Text
	Errno   int `json:",omitempty"`
	// NotFound marks a command whose program does not exist.
	NotFound bool `json:",omitempty"`
	// Causes is as in [api.Failure]. Only a daemon that passes a tree on sets it.
	Causes []string `json:",omitempty"`
}

// NewError describes err, which may be nil.
func NewError(err error) *Error {
	if e, ok := errors.AsType[*Error](err); ok || err == nil {
		return e
	}
	errno, _ := errors.AsType[syscall.Errno](err)
	return &Error{Message: Text(err.Error()), Errno: int(errno)}
}

// Error returns the message, cut short and made safe to print.
func (e *Error) Error() string { return Printable(string(e.Message[:min(len(e.Message), 1024)])) }

// Unwrap returns the errno, if there is one.
func (e *Error) Unwrap() error {
	if e.Errno <= 0 {
		return nil
	}
	return syscall.Errno(e.Errno)
}

// Printable escapes whatever in a guest's text could steer a terminal or forge a
// line of a log.
func Printable(s string) string {
	var safe []byte
	for _, r := range s {
		if strconv.IsPrint(r) {
			safe = append(safe, string(r)...)
		} else {
			quoted := strconv.QuoteRune(r)
			safe = append(safe, quoted[1:len(quoted)-1]...)
		}
	}
	return string(safe)
}
