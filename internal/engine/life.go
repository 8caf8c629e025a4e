package engine

import "time"

// Life is a sandbox's clock. It is stored, and changes in the same commit as the state.
type Life struct {
	Deadline time.Time `json:"deadline,omitzero"`
	// Timeout is what a resume grants.
	Timeout          time.Duration `json:"timeout,omitempty"`
	SuspendOnTimeout bool          `json:"suspend_on_timeout,omitempty"`
	// FilesOnTimeout has that suspension store no memory.
	FilesOnTimeout bool `json:"files_on_timeout,omitempty"`
	// FilesOnly is set while it is stored with no memory. No use wakes it, and a resume boots it.
	FilesOnly bool `json:"files_only,omitempty"`
	// Parked is when it was suspended on purpose, which stops its deadline. One that the
	// engine has suspended by itself is not parked, and its next use wakes it.
	Parked time.Time `json:"parked,omitzero"`
	// Retention is how long it may stay parked. Zero is for ever.
	Retention time.Duration `json:"retention,omitempty"`
	// AutoResume lets a use of its ports, commands or files wake it when it is parked.
	AutoResume bool `json:"auto_resume,omitempty"`
	// Drained is set from a drain until it runs again, and stops its deadline.
	Drained *Drained `json:"drained,omitempty"`
}

// Drained marks a sandbox that was running when its host was drained.
type Drained struct {
	// By names the state folder whose engine is to resume it. Any host wakes it on demand.
	By string `json:"by"`
	// At is when its deadline stopped.
	At time.Time `json:"at"`
}

// IsParked reports whether it was suspended on purpose.
func (l Life) IsParked() bool { return !l.Parked.IsZero() }

// Grant starts the clock afresh. For one that is parked, that waits for its resume.
func (l *Life) Grant(timeout time.Duration) {
	l.Timeout = timeout
	if l.IsParked() {
		return
	}
	l.Drained, l.Deadline = nil, time.Time{}
	if timeout != 0 {
		l.Deadline = time.Now().Add(timeout).UTC()
	}
}

func (l *Life) park() {
	if !l.IsParked() {
		l.Parked, l.Drained = time.Now().UTC(), nil
	}
}

// run starts the clock again: afresh if it was parked, and otherwise where it stopped.
func (l *Life) run() {
	switch {
	case l.IsParked():
		l.Parked = time.Time{}
		l.Grant(l.Timeout)
	case l.Drained != nil && !l.Deadline.IsZero():
		l.Deadline = l.Deadline.Add(time.Since(l.Drained.At))
	}
	l.Drained, l.FilesOnly = nil, false
}

// Due returns when the sandbox's time is up, or zero.
func (l Life) Due() time.Time {
	switch {
	case !l.IsParked() && l.Drained == nil:
		return l.Deadline
	case l.IsParked() && l.Retention != 0:
		return l.Parked.Add(l.Retention)
	}
	return time.Time{}
}

func passed(t time.Time) bool { return !t.IsZero() && !time.Now().Before(t) }
