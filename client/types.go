package client

import "github.com/bulkhead-vm/bulkhead/api"

// These are package bulkhead's too. Package api describes each, and has the errors.

// Spec describes a sandbox.
type Spec = api.Spec

// Limits bounds what a sandbox takes from its neighbours.
type Limits = api.Limits

// Mount puts a volume in a sandbox.
type Mount = api.Mount

// Policy says what a sandbox may reach.
type Policy = api.Policy

// Rule describes some traffic.
type Rule = api.Rule

// PortRange is the ports from First to Last.
type PortRange = api.PortRange

// Secret is a value that the gateway adds to TLS requests, in place of the placeholder that the guest holds.
type Secret = api.Secret

// CopyOptions says what a copy in leaves out, and who hears of its progress.
type CopyOptions = api.CopyOptions

// CopyLimits bounds what a copy out takes from a guest.
type CopyLimits = api.CopyLimits

// TerminalSize is the size of a terminal.
type TerminalSize = api.TerminalSize

// State is where a sandbox is in its life.
type State = api.State

// Device holds the counters of one of a sandbox's devices.
type Device = api.Device

// Snapshot describes a stored copy of a sandbox: its memory, vCPUs, devices and disk.
type Snapshot = api.Snapshot

// Volume is a disk that outlives the sandboxes that mount it.
type Volume = api.Volume

// ImageInfo describes a stored image.
type ImageInfo = api.ImageInfo

// ExitError says that a command ran and failed.
type ExitError = api.ExitError

// Sandbox describes a sandbox.
type Sandbox struct {
	// A key is not told the PID, Image or Snapshot.
	api.Info
	Name string `json:"name,omitempty"`
	// Error is why it has ended.
	Error string `json:"error,omitempty"`
	// Owner names the key that made it. It is empty for the operator.
	Owner string `json:"owner,omitempty"`
	// Template names the image, snapshot or template that it was made from.
	Template string `json:"template"`
	// PortToken, in the header E2B-Traffic-Access-Token, opens its ports and nothing else.
	PortToken string `json:"port_token,omitempty"`
}

// Stats holds a running or paused sandbox's counters.
type Stats struct {
	Usage api.Usage `json:"usage"`
	// Guest is nil if the guest is paused, or does not answer.
	Guest *api.GuestUsage `json:"guest,omitempty"`
	// These count what has passed the gateway.
	BytesSent     uint64   `json:"bytes_sent"`
	BytesReceived uint64   `json:"bytes_received"`
	Devices       []Device `json:"devices"`
}

// Event is a change in a sandbox's life, or one of the kinds below.
type Event struct {
	api.Notice
	Network *api.Event `json:"network,omitempty"`
}

const (
	// EventNetwork carries a record of the network's audit.
	EventNetwork api.NoticeKind = "network"
	// EventGap means that the events of one of a fleet's workers may be missing from now on, until it answers again.
	EventGap api.NoticeKind = "gap"
	// EventOverflow is the last that a reader gets if it has fallen behind.
	EventOverflow api.NoticeKind = "overflow"
)

// ReasonRate is the [Error.Reason] of a request that came faster than its key allows.
const ReasonRate = "rate_limited"

// Error is a refusal or a failure of the daemon's. [errors.Is] finds the same causes in it as
// in the library's error.
type Error struct {
	// Status is an HTTP status.
	Status int `json:"code"`
	api.Failure
	// Reason tells apart refusals that share a status.
	Reason string `json:"error_code,omitempty"`
	// Ending is set if the sandbox that was not found has been removed within a day.
	Ending *api.Ending `json:"ending,omitempty"`
}
