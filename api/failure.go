package api

import (
	"context"
	"errors"
	"io/fs"
	"runtime"
	"slices"
	"syscall"
)

// Code is an error with a name, by which it keeps its identity in another process or a
// stored record. A name never changes.
type Code struct{ name, text string }

func (c *Code) Error() string { return c.text }

// standard names the errors of Go's own that callers test for.
var standard = [...]struct {
	name string
	err  error
}{
	{"file-not-found", fs.ErrNotExist},
	{"file-exists", fs.ErrExist},
	{"permission", fs.ErrPermission},
	{"invalid-argument", fs.ErrInvalid},
	{"unsupported", errors.ErrUnsupported},
	{"cancelled", context.Canceled},
	{"deadline", context.DeadlineExceeded},
}

// Failure is an error on its way between processes. [errors.Is] finds the same causes
// in it as in the error that it describes.
type Failure struct {
	Message string `json:"message"`
	// Causes holds the names of its causes.
	Causes []string `json:"causes,omitempty"`
	// Errno is as Linux numbers it.
	Errno int `json:"errno,omitempty"`
}

// Describe returns nil for nil.
func Describe(err error) *Failure {
	if err == nil {
		return nil
	}
	errno, _ := errors.AsType[syscall.Errno](err)
	f := &Failure{Message: err.Error(), Errno: int(errno)}
	for name, cause := range namedCauses {
		if errors.Is(err, cause) {
			f.Causes = append(f.Causes, name)
		}
	}
	return f
}

func namedCauses(yield func(string, error) bool) {
	for _, code := range codes {
		if !yield(code.(*Code).name, code) { //nolint:errorlint // none is wrapped
			return
		}
	}
	for _, s := range standard {
		if !yield(s.name, s.err) {
			return
		}
	}
}

func (f *Failure) Error() string { return f.Message }

// Unwrap returns the causes that this release knows.
func (f *Failure) Unwrap() (causes []error) {
	for name, cause := range namedCauses {
		if slices.Contains(f.Causes, name) {
			causes = append(causes, cause)
		}
	}
	if f.Errno > 0 && runtime.GOOS == "linux" {
		causes = append(causes, syscall.Errno(f.Errno))
	}
	return causes
}
