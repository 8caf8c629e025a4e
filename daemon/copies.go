package daemon

import (
	"cmp"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/openapi"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/guest/tree"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// sendTree passes a guest's tree on. It is the client that bounds it, and distrusts it.
func (s *Server) sendTree(c *call) error {
	r, end := s.untilStop(c.r)
	defer end()
	guest, source, err := c.box.OpenPack(r.Context(), r.URL.Query().Get("path"))
	if err != nil {
		return c.box.blameGuest(err)
	}
	defer guest.Close()
	c.w.Header().Set("Content-Type", wire.StreamType)
	c.w.Header().Set(wire.HeaderName, url.PathEscape(path.Base(source)))
	frames := wire.Frames(nil, c.w)
	readErr, sendErr := tree.Relay(frames, guest.Conn)
	if readErr == nil {
		return sendErr
	}
	err = c.box.blameGuest(guest.Explain(readErr))
	if c.w.status != 0 {
		failure := s.tell(c, err)
		_ = frames.Send(protocol.Reply{Error: &protocol.Error{Message: protocol.Text(failure.Message), Errno: failure.Errno, Causes: failure.Causes}}) // the client may have gone
	}
	return err
}

func (s *Server) receiveTree(c *call) error {
	r, end := s.untilStop(c.r)
	defer end()
	query := r.URL.Query()
	name := query.Get("name")
	if strings.Contains(name, "/") {
		return invalid("the name %.200q has a slash", name)
	}
	return noContent(c, c.box.Unpack(r.Context(), query.Get("path"), name, func(guest *protocol.Conn) (readErr, sendErr error) {
		if readErr, sendErr = tree.Relay(guest, wire.Frames(r.Body, nil)); readErr != nil {
			readErr = invalid("read the tree: %.200v", readErr)
		}
		return readErr, sendErr
	}))
}

// noContent answers a request to a guest that has no result.
func noContent(c *call, err error) error {
	if err == nil {
		c.w.WriteHeader(http.StatusNoContent)
	}
	return c.box.blameGuest(err)
}

// fileOf returns the sandbox's files, and the name among them of the request's path.
func fileOf(c *call, r *http.Request) (files *bulkhead.FS, name string) {
	name = r.URL.Query().Get("path")
	if !path.IsAbs(name) {
		name = c.box.Info().Dir + "/" + name
	}
	return c.box.library.FS().WithContext(r.Context()), cmp.Or(path.Clean(name)[1:], ".")
}

func (s *Server) readFile(c *call) error {
	r, end := s.untilStop(c.r)
	defer end()
	files, name := fileOf(c, r)
	file, err := files.Open(name)
	if err != nil {
		return c.box.blameGuest(err)
	}
	defer file.Close()
	// A browser must not run a guest's file as a page of the daemon's.
	c.w.Header().Set("Content-Type", openapi.Bytes)
	c.w.Header().Set("X-Content-Type-Options", "nosniff")
	if _, err = io.Copy(c.w, file); err != nil && c.w.status != 0 {
		panic(http.ErrAbortHandler) // so that a part is not taken for the whole
	}
	return c.box.blameGuest(err)
}

func (s *Server) writeFile(c *call) error {
	r, end := s.untilStop(c.r)
	defer end()
	files, name := fileOf(c, r)
	asked := cmp.Or(r.URL.Query().Get("mode"), "644")
	if asked == "keep" {
		asked = "644"
		if info, err := files.Stat(name); err == nil {
			asked = strconv.FormatUint(uint64(info.Mode().Perm()), 8)
		}
	}
	mode, err := strconv.ParseUint(asked, 8, 9)
	if err != nil {
		return invalid(`the mode is from 0 to 777, in octal, or "keep"`)
	}
	if err = files.MkdirAll(path.Dir(name), 0o755); err == nil {
		err = files.WriteFile(name, r.Body, fs.FileMode(mode))
	}
	return noContent(c, err)
}
