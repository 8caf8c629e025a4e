package bulkhead

import (
	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
)

// Packages api and api/setup describe each of these.

// What an engine and a sandbox are given.
type (
	Config            = setup.Config
	RemoteCredentials = setup.RemoteCredentials
	Upstream          = setup.Upstream
	Resolver          = setup.Resolver
	TrafficLimits     = setup.TrafficLimits
	ImageLimits       = api.ImageLimits
	Spec              = api.Spec
	Limits            = api.Limits
	Mount             = api.Mount
	Checkpoints       = api.Checkpoints
	Policy            = api.Policy
	Rule              = api.Rule
	PortRange         = api.PortRange
	Secret            = api.Secret
	SnapshotOptions   = api.SnapshotOptions
	ForkOptions       = api.ForkOptions
	CopyLimits        = api.CopyLimits
	TerminalSize      = api.TerminalSize
)

// What they give back.
type (
	Info          = api.Info
	State         = api.State
	Usage         = api.Usage
	GuestUsage    = api.GuestUsage
	Device        = api.Device
	Snapshot      = api.Snapshot
	Volume        = api.Volume
	ImageInfo     = api.ImageInfo
	ImageProgress = api.ImageProgress
	ExitError     = api.ExitError
	Check         = api.Check
	Notice        = api.Notice
	NoticeKind    = api.NoticeKind
	Event         = api.Event
	EventKind     = api.EventKind
	Denial        = api.Denial
	Traffic       = api.Traffic
)

// DefaultStateDir is where an engine keeps its state unless told otherwise.
const DefaultStateDir = setup.DefaultStateDir

// The states.
//
//	Running            -- Pause -->    Paused
//	Running, Paused    -- Suspend -->  Suspended
//	Paused, Suspended  -- Resume -->   Running
//	Running, Paused    -- a crash -->  Ended
//	any but Closed     -- Rollback --> Running
//	any but Closed     -- Restart -->  Running
//	any                -- Close -->    Closed
const (
	Running   = api.Running
	Paused    = api.Paused
	Suspended = api.Suspended
	Ended     = api.Ended
	Closed    = api.Closed
)

// The kinds of notice.
const (
	NoticeCreated     = api.NoticeCreated
	NoticeAdopted     = api.NoticeAdopted
	NoticePaused      = api.NoticePaused
	NoticeSuspended   = api.NoticeSuspended
	NoticeResumed     = api.NoticeResumed
	NoticeSnapshotted = api.NoticeSnapshotted
	NoticeRolledBack  = api.NoticeRolledBack
	NoticeRestarted   = api.NoticeRestarted
	NoticePolicySet   = api.NoticePolicySet
	NoticeEnded       = api.NoticeEnded
	NoticeHeld        = api.NoticeHeld
	NoticeReleased    = api.NoticeReleased
	NoticeClosed      = api.NoticeClosed
	NoticeRemoved     = api.NoticeRemoved
)

// The kinds of event, and the rules that stand for none.
const (
	EventDNS     = api.EventDNS
	EventConnect = api.EventConnect
	EventTLS     = api.EventTLS
	EventRequest = api.EventRequest
	EventDial    = api.EventDial
	EventPacket  = api.EventPacket
	EventRevoke  = api.EventRevoke
	EventError   = api.EventError

	RuleDefault = api.RuleDefault
	RuleLimit   = api.RuleLimit
)
