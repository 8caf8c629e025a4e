package envd

import (
	"cmp"
	"encoding/json"
	"log/slog"
	"net/http"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

const maxHeaderBytes = 64 << 10

// NewServer returns a server with the limits of the API, and every protocol that the SDKs speak.
func NewServer(handler http.Handler, log *slog.Logger) *http.Server {
	server := &http.Server{
		Handler: handler, Protocols: new(http.Protocols), ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn),
		MaxHeaderBytes: maxHeaderBytes, ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 10 * time.Minute,
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	return server
}

// WriteEnding answers a request for the events of a sandbox that is gone, with its last.
func WriteEnding(w http.ResponseWriter, e *api.Ending) error {
	w.Header().Set("Content-Type", wire.EventsType)
	lines := json.NewEncoder(w)
	if e.Failure != "" {
		if err := lines.Encode(api.Notice{Time: cmp.Or(e.Failed, e.Time), Kind: api.NoticeEnded, Sandbox: e.Sandbox, Detail: e.Failure}); err != nil {
			return err
		}
	}
	return lines.Encode(api.Notice{Time: e.Time, Kind: api.NoticeRemoved, Sandbox: e.Sandbox, Detail: e.Cause, By: e.By})
}
