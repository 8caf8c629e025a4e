package api

import "time"

// State is where a sandbox is in its life.
type State string

// The states.
const (
	// Running is the only state in which a sandbox takes commands.
	Running State = "running"
	// Paused keeps its memory, and its open streams wait.
	Paused State = "paused"
	// Suspended has no process. It is in the state folder or the remote store,
	// whatever becomes of the engine.
	Suspended State = "suspended"
	// Ended has stopped by itself, for a cause that it keeps.
	Ended State = "ended"
	// Closed is final.
	Closed State = "closed"
)

// Notice is a change in a sandbox's life.
type Notice struct {
	Time    time.Time  `json:"time"`
	Kind    NoticeKind `json:"kind"`
	Sandbox string     `json:"sandbox,omitempty"`
	// Detail is the cause, or a snapshot's name.
	Detail string `json:"detail,omitempty"`
}

// NoticeKind says what happened.
type NoticeKind string

// A sandbox's first notice is one of these.
const (
	NoticeCreated NoticeKind = "created"
	// NoticeAdopted is for one that an earlier engine left, or that was found suspended.
	NoticeAdopted NoticeKind = "adopted"
)

// These come during its life.
const (
	NoticePaused      NoticeKind = "paused"
	NoticeSuspended   NoticeKind = "suspended"
	NoticeResumed     NoticeKind = "resumed"
	NoticeSnapshotted NoticeKind = "snapshotted"
	NoticeRolledBack  NoticeKind = "rolled_back"
	NoticeRestarted   NoticeKind = "restarted"
	NoticePolicySet   NoticeKind = "policy_set"
	NoticeEnded       NoticeKind = "ended"
	// NoticeHeld means that a guest's write has found the host's disk full, and waits for
	// room. NoticeReleased means that it has gone on.
	NoticeHeld     NoticeKind = "held"
	NoticeReleased NoticeKind = "released"
)

// These end it.
const (
	// NoticeClosed means that the engine no longer has it. It may still be stored, or run elsewhere.
	NoticeClosed NoticeKind = "closed"
	// NoticeRemoved follows NoticeClosed if it is gone for good.
	NoticeRemoved NoticeKind = "removed"
)
