package daemon

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/daemon/internal/openapi"
	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

const (
	uploadsDir = "uploads"
	maxUpload  = 16 << 30
	// maxUploads is for each key, whose quota bounds their size.
	maxUploads = 10_000
	// An upload is kept for uploadLife after its last use, and a link works for linkLife.
	uploadLife = 24 * time.Hour
	linkLife   = time.Hour
)

// uploads holds the archives that E2B's builds copy from, in a folder for each key. A key names
// them by hashes of its own, which only its own builds rely on.
type uploads struct {
	dir string
	// secret signs links, which so end with the daemon.
	secret string
}

// folder has a suffix for the sake of the operator, who has no name.
func (u *uploads) folder(owner string) string { return filepath.Join(u.dir, owner+".files") }

func (u *uploads) path(owner, hash string) (string, error) {
	if hash == "" || len(hash) > 128 || strings.Trim(hash, "0123456789abcdef") != "" {
		return "", invalid("a hash of files is up to 128 lower-case hex digits")
	}
	return filepath.Join(u.folder(owner), hash), nil
}

// touch reports whether there is such an upload, and keeps it from expiring.
func touch(path string) bool { return os.Chtimes(path, time.Time{}, time.Now()) == nil }

// use returns the path of an upload that a build needs.
func (u *uploads) use(owner, hash string) (string, error) {
	path, err := u.path(owner, hash)
	if err == nil && !touch(path) {
		err = invalid("the files with the hash %s have not been uploaded", hash)
	}
	return path, err
}

func (u *uploads) size(owner string) (total int64) {
	entries, _ := os.ReadDir(u.folder(owner)) // most keys have none
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && !strings.HasPrefix(entry.Name(), wholefile.Prefix) {
			total += info.Size()
		}
	}
	return total
}

// prune removes what has gone unused, and at a start what a crash has left half written.
func (u *uploads) prune(starting bool) {
	paths, _ := filepath.Glob(filepath.Join(u.dir, "*", "*"))
	for _, path := range paths {
		info, err := os.Stat(path)
		if err == nil && time.Since(info.ModTime()) > uploadLife || starting && strings.HasPrefix(filepath.Base(path), wholefile.Prefix) {
			_ = os.Remove(path) // the next time will do
		}
	}
}

// sign covers the key's ID, so a new key of that name has no use of old links.
func (u *uploads) sign(who caller, hash, expires string) string {
	mac := hmac.New(sha256.New, []byte(u.secret))
	fmt.Fprintf(mac, "%q %q %q %q", who.Name, who.ID, hash, expires)
	return hex.EncodeToString(mac.Sum(nil))
}

type e2bUploadLink struct {
	Present bool   `json:"present"`
	URL     string `json:"url"`
}

func (s *Server) e2bUploadLink(c *call, _ *none) (out e2bUploadLink, err error) {
	if _, err := s.ownTemplate(c); err != nil {
		return out, err
	}
	hash, expires := c.r.PathValue("hash"), strconv.FormatInt(time.Now().Add(linkLife).Unix(), 10)
	path, err := s.uploads.path(c.Name, hash)
	if err != nil {
		return out, err
	}
	link := url.URL{Scheme: "http", Host: c.r.Host, Path: "/uploads/" + hash}
	if c.r.TLS != nil || c.r.Header.Get("X-Forwarded-Proto") == "https" {
		link.Scheme = "https"
	}
	query := url.Values{"key": {c.Name}, "expires": {expires}, "signature": {s.uploads.sign(c.caller, hash, expires)}}
	if s.worker != nil {
		query.Set("worker", s.worker.Name)
	}
	link.RawQuery = query.Encode()
	return e2bUploadLink{touch(path), link.String()}, nil
}

func uploadRoute() *route {
	return raw("PUT /uploads/{hash}", "Upload a build's files, to a signed link", http.StatusOK, openapi.Body{}, (*Server).receiveUpload).
		takes(openapi.Body{Media: openapi.Bytes}).query("key", "expires", "signature", "worker")
}

// signer returns whom a link was made for.
func (s *Server) signer(r *http.Request) (caller, error) {
	query, who := r.URL.Query(), theOperator
	if name := query.Get("key"); name != "" {
		who, _ = s.known(s.keys.Get(name)) // a stranger has no links
	}
	expires, _ := strconv.ParseInt(query.Get("expires"), 10, 64)
	if !who.owns(query.Get("key")) || expires < time.Now().Unix() || !matches(query.Get("signature"), s.uploads.sign(who, r.PathValue("hash"), query.Get("expires"))) {
		return caller{}, refuse(http.StatusForbidden, "the link is wrong or has expired; start the build again")
	}
	return who, nil
}

func (s *Server) receiveUpload(c *call) (err error) {
	if c.caller, err = s.signer(c.r); err != nil {
		return err
	}
	end, err := s.charge(c, false)
	if err != nil {
		return err
	}
	defer end()
	path, err := s.uploads.path(c.Name, c.r.PathValue("hash"))
	if err != nil {
		return err
	}
	if size := c.r.ContentLength; size < 0 || size > maxUpload {
		return refuse(http.StatusRequestEntityTooLarge, "an upload states its length, which is at most %d GiB", maxUpload>>30)
	}
	if others, _ := os.ReadDir(filepath.Dir(path)); len(others) >= maxUploads {
		return overQuota("uploads in a day", maxUploads+1, maxUploads)
	}
	room := &claim{quota: load{disk: c.r.ContentLength}}
	if _, err := s.reserve(c.ctx, c.caller, room); err != nil {
		return err
	}
	defer s.release(room)
	if err := s.engine.CheckDisk(); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	defer s.countStored()
	err = wholefile.File{Path: path}.Fill(func(f *os.File) error {
		_, err := io.Copy(f, c.r.Body)
		return err
	})
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return invalid("the upload broke off")
	}
	return err
}
