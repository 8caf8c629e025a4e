package api

import (
	"cmp"
	"time"
)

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
	// By says who asked for a removal, if a daemon knows.
	By string `json:"by,omitempty"`
}

// Ending says when and why a sandbox was removed.
type Ending struct {
	Sandbox string    `json:"sandbox"`
	Time    time.Time `json:"time"`
	// Cause and By are as in its last [Notice].
	Cause string `json:"cause"`
	By    string `json:"by,omitempty"`
	// Failure is why it had stopped by itself before that, and Failed when.
	Failure string    `json:"failure,omitempty"`
	Failed  time.Time `json:"failed,omitzero"`
}

// Why completes "it was removed".
func (e *Ending) Why() string {
	switch e.Cause {
	case "timeout":
		return "when its timeout passed"
	case "asked":
		return "by " + cmp.Or(e.By, "request")
	}
	return "because " + e.Cause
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
	// NoticeRecovered follows the resume of a checkpoint, whose time is its Detail.
	NoticeRecovered NoticeKind = "recovered"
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
