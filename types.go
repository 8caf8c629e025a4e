package bulkhead

import (
	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
)

// Packages api and api/setup describe each of these.

// Config sets up an engine.
type Config = setup.Config

// RemoteCredentials are the keys to an S3 store.
type RemoteCredentials = setup.RemoteCredentials

// Upstream says how allowed traffic leaves the host.
type Upstream = setup.Upstream

// Resolver finds a name's addresses.
type Resolver = setup.Resolver

// TrafficLimits caps what one sandbox can ask of the engine's gateway.
type TrafficLimits = setup.TrafficLimits

// ImageLimits bounds what one image may cost to pull or import.
type ImageLimits = api.ImageLimits

// Spec describes a sandbox.
type Spec = api.Spec

// Limits bounds what a sandbox takes from its neighbours.
type Limits = api.Limits

// Mount puts a volume in a sandbox.
type Mount = api.Mount

// Checkpoints is a rule for rolling snapshots.
type Checkpoints = api.Checkpoints

// Policy says what a sandbox may reach.
type Policy = api.Policy

// Rule describes some traffic.
type Rule = api.Rule

// PortRange is the ports from First to Last.
type PortRange = api.PortRange

// Secret is a value that the gateway adds to TLS requests, in place of the placeholder that the guest holds.
type Secret = api.Secret

// SnapshotOptions describes a snapshot to take.
type SnapshotOptions = api.SnapshotOptions

// ForkOptions describes forks to make.
type ForkOptions = api.ForkOptions

// CopyOptions says what a copy in leaves out, and who hears of its progress.
type CopyOptions = api.CopyOptions

// CopyLimits bounds what a copy out takes from a guest.
type CopyLimits = api.CopyLimits

// TerminalSize is the size of a terminal.
type TerminalSize = api.TerminalSize

// Info describes a sandbox.
type Info = api.Info

// State is where a sandbox is in its life.
type State = api.State

// Usage is what a sandbox takes from the host, as its cgroup counts it since it was last created, resumed from suspension or rolled back.
type Usage = api.Usage

// GuestUsage is what a guest says of its own memory and writable disk, in bytes.
type GuestUsage = api.GuestUsage

// Device holds the counters of one of a sandbox's devices.
type Device = api.Device

// Snapshot describes a stored copy of a sandbox: its memory, vCPUs, devices and disk.
type Snapshot = api.Snapshot

// Volume is a disk that outlives the sandboxes that mount it.
type Volume = api.Volume

// ImageInfo describes a stored image.
type ImageInfo = api.ImageInfo

// ImageProgress says how far a pull or an import has come.
type ImageProgress = api.ImageProgress

// ExitError says that a command ran and failed.
type ExitError = api.ExitError

// Check is one line of a report on a host.
type Check = api.Check

// Notice is a change in a sandbox's life.
type Notice = api.Notice

// NoticeKind says what happened.
type NoticeKind = api.NoticeKind

// Event is one record of the network's audit.
type Event = api.Event

// EventKind says what an Event is about.
type EventKind = api.EventKind

// Denial is something that was denied, however many times.
type Denial = api.Denial

// Traffic is the totals of a sandbox's network.
type Traffic = api.Traffic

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
	NoticeRecovered   = api.NoticeRecovered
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
