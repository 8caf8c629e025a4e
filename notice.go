package bulkhead

// Notice is something that happened to a sandbox, and that no call brought about.
type Notice struct {
	Sandbox string
	Kind    NoticeKind
}

// NoticeKind says what happened.
type NoticeKind string

// The kinds of notice.
const (
	// NoticeHeld means that a guest's write has found the host's disk full, and waits for room.
	NoticeHeld NoticeKind = "held"
	// NoticeReleased means that it has gone on.
	NoticeReleased NoticeKind = "released"
	// NoticeAdopted means that the engine has adopted a sandbox that [Open] could not.
	NoticeAdopted NoticeKind = "adopted"
)

func (e *Engine) notify(id string, kind NoticeKind) {
	if e.config.Notices != nil {
		e.config.Notices(Notice{id, kind})
	}
}

func (e *Engine) noteHeld(id string, held bool) {
	if held {
		e.config.Logger.Warn("a sandbox waits for room on the host's disk", "sandbox", id)
		e.notify(id, NoticeHeld)
	} else {
		e.config.Logger.Info("a sandbox has room on the host's disk again", "sandbox", id)
		e.notify(id, NoticeReleased)
	}
}
