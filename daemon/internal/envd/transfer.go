package envd

import (
	"cmp"
	"compress/gzip"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"reflect"
	"strconv"
	"syscall"

	"github.com/bulkhead-vm/bulkhead/daemon/internal/openapi"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/rpc"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

const (
	maxUploads = 10_000 // files in one request
	// maxUpload is the size of the largest disk. A smaller one refuses when it is full.
	maxUpload = 1 << 40
)

func transferRoutes() []Route {
	query := []string{"path", "username", "signature", "signature_expiration"}
	return []Route{
		{openapi.Operation{
			Method: http.MethodGet, Path: "/files", Summary: "Read a file", Status: http.StatusOK,
			Query: query, Response: openapi.Body{Media: openapi.Bytes},
		}, plain((*Guest).download)},
		{openapi.Operation{
			Method: http.MethodPost, Path: "/files", Summary: "Write a file, or the files of a multipart form", Status: http.StatusOK,
			Query: append([]string{"mode", "link"}, query...), Request: openapi.Body{Media: "*/*"},
			Response: openapi.Body{Media: openapi.JSON, Type: reflect.TypeFor[[]rpc.Written]()},
		}, plain((*Guest).upload)},
	}
}

// plain words failures as the routes outside Connect do.
func plain(f func(*Guest, http.ResponseWriter, *http.Request) error) func(*Guest, http.ResponseWriter, *http.Request) error {
	return func(g *Guest, w http.ResponseWriter, r *http.Request) error {
		err := f(g, w, r)
		failure := g.classify(err)
		if failure == nil {
			return nil
		}
		status := failure.Code.Status()
		switch {
		case errors.Is(err, syscall.ENOSPC):
			status = http.StatusInsufficientStorage
		case errors.As(err, new(*http.MaxBytesError)):
			status = http.StatusRequestEntityTooLarge
		case failure.Code == rpc.Unavailable:
			status = http.StatusBadGateway
		}
		WriteJSON(w, status, map[string]any{"code": status, "message": failure.Message})
		return err
	}
}

func (g *Guest) download(w http.ResponseWriter, r *http.Request) error {
	f := g.files(r.Context(), r)
	name, err := f.resolveGiven(r.URL.Query().Get("path"))
	if err != nil {
		return err
	}
	file, err := f.Open(name)
	g.Log.Add(loggerFiles, "File read", map[string]string{"path": path.Join("/", name)}, err)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return rpc.Errorf(rpc.InvalidArgument, "%.200q is not a regular file", "/"+name)
	}
	// A browser must not run a guest's file as a page of the daemon's.
	w.Header().Set("Content-Type", openapi.Bytes)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if seeker, ok := file.(io.ReadSeeker); ok && r.Header.Get("Range") != "" {
		http.ServeContent(w, r, "", info.ModTime(), seeker)
		return nil
	}
	// No length is given, since files in /proc have none and others may grow.
	if _, err := io.Copy(w, file); err != nil {
		panic(http.ErrAbortHandler) // so that a part is not taken for the whole
	}
	return nil
}

func (g *Guest) upload(w http.ResponseWriter, r *http.Request) error {
	metadata, err := readMetadata(r.Header)
	if err != nil {
		return err
	}
	if metadata != nil && !(*engine.Sandbox)(g.box).TakesOptions() {
		return rpc.Errorf(rpc.InvalidArgument, "this guest was booted by an earlier release, and keeps no metadata; restart it")
	}

	body := http.MaxBytesReader(w, r.Body, maxUpload)
	switch encoding := r.Header.Get("Content-Encoding"); encoding {
	case "", "identity":
	case "gzip":
		unpacked, err := gzip.NewReader(body)
		if err != nil {
			return rpc.Errorf(rpc.InvalidArgument, "the body is not gzip: %v", err)
		}
		body = http.MaxBytesReader(w, unpacked, maxUpload)
	default:
		return rpc.Errorf(rpc.InvalidArgument, "the encoding %.40q is not supported", encoding)
	}

	f, query := g.files(r.Context(), r), r.URL.Query()
	f.FS = f.WithContext(engine.WithOptions(r.Context(), protocol.Options{InPlace: true, AttributePrefix: metadataPrefix, Attributes: metadata}))
	written := []rpc.Written{}
	write := func(given string, content io.Reader) error {
		name, err := f.resolveGiven(given)
		if err != nil {
			return err
		}
		written = append(written, rpc.Written{Name: path.Base(name), Type: "file", Path: path.Join("/", name), Metadata: metadata})
		err = f.write(name, content, query.Get("mode"), query.Get("link"))
		g.Log.Add(loggerFiles, "File write", map[string]string{"path": path.Join("/", name)}, err)
		return err
	}
	if media, parameters, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); media == "multipart/form-data" {
		err = eachPart(multipart.NewReader(body, parameters["boundary"]), query.Get("path"), write)
	} else {
		err = write(query.Get("path"), body)
	}
	if err == nil {
		WriteJSON(w, http.StatusOK, written)
	}
	return err
}

// eachPart passes on a form's files. If only is set, it names the form's one file.
func eachPart(form *multipart.Reader, only string, write func(name string, content io.Reader) error) error {
	for count := 0; ; count++ {
		part, err := form.NextRawPart()
		switch {
		case err == io.EOF:
			return nil
		case err != nil:
			return rpc.Errorf(rpc.InvalidArgument, "the form is malformed: %.200v", err)
		case part.FormName() != "file":
			return rpc.Errorf(rpc.InvalidArgument, "the form field %.100q is not supported", part.FormName())
		case count == maxUploads || count == 1 && only != "":
			return rpc.Errorf(rpc.InvalidArgument, "a form has up to %d files, or one if a path is given", maxUploads)
		}
		// FileName would drop the folders.
		_, parameters, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		if err := write(cmp.Or(only, parameters["filename"]), part); err != nil {
			return err
		}
	}
}

// write keeps the mode of a file that exists, unless one is given in octal.
func (f *files) write(name string, content io.Reader, octal, link string) error {
	mode, err := strconv.ParseUint(cmp.Or(octal, "644"), 8, 9)
	if err != nil {
		return rpc.Errorf(rpc.InvalidArgument, "the mode %.40q is not from 0 to 777", octal)
	}
	old, err := f.Stat(name)
	switch {
	case err != nil:
		if err := f.MkdirAll(path.Dir(name), 0o755); err != nil {
			return err
		}
	case old.IsDir() && link == "":
		return rpc.Errorf(rpc.InvalidArgument, "%.200q is a folder", "/"+name)
	case octal == "":
		mode = uint64(old.Mode().Perm())
	}
	if link != "" {
		return f.link(link, name)
	}
	return f.WriteFile(name, content, fs.FileMode(mode))
}

// link makes a link, in place of any file or link of that name.
func (f *files) link(target, name string) error {
	temporary := path.Join(path.Dir(name), ".bulkhead-"+rand.Text())
	if err := f.Symlink(target, temporary); err != nil {
		return err
	}
	if err := f.Rename(temporary, name); err != nil {
		return errors.Join(err, f.Remove(temporary))
	}
	return nil
}
