package daemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"slices"
	"syscall"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/rpc"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// The values of error_code. The first two are E2B's.
const (
	reasonFull     = "sandbox_capacity_unavailable"
	reasonMismatch = "idempotency_request_mismatch"
	reasonQuota    = "quota_exceeded"
	reasonRate     = client.ReasonRate
)

// impliedCauses are for a refusal that has only a status.
var impliedCauses = map[int]error{
	http.StatusBadRequest: api.ErrInvalid, http.StatusUnauthorized: fs.ErrPermission, http.StatusForbidden: fs.ErrPermission,
	http.StatusNotFound: api.ErrNotFound, http.StatusRequestEntityTooLarge: api.ErrLimit, http.StatusTooManyRequests: api.ErrLimit,
	http.StatusNotImplemented: errors.ErrUnsupported,
}

func refuse(status int, format string, args ...any) *client.Error {
	return causedBy(impliedCauses[status], status, fmt.Sprintf(format, args...))
}

// causedBy lets a client's [errors.Is] find what it would in cause, which may be nil.
func causedBy(cause error, status int, message string) *client.Error {
	failure := &client.Error{Status: status}
	if cause != nil {
		failure.Failure = *api.Describe(cause)
	}
	failure.Message = message
	return failure
}

func because(reason string, failure *client.Error) *client.Error {
	failure.Reason = reason
	return failure
}

var (
	errOperatorOnly = refuse(http.StatusForbidden, "only the operator may do that, on the daemon's socket")
	errStopping     = refuse(http.StatusServiceUnavailable, "the daemon is stopping")
)

func invalid(format string, args ...any) error { return refuse(http.StatusBadRequest, format, args...) }

// missing is also the answer for what belongs to someone else.
func missing(kind, name string) error {
	return refuse(http.StatusNotFound, "%s %.140q was not found", kind, name)
}

// option is one of E2B's that Bulkhead does not have.
type option struct {
	name  string
	given bool
}

func refuseOptions(options ...option) error {
	for _, o := range options {
		if o.given {
			return invalid("the option %s is not supported", o.name)
		}
	}
	return nil
}

func isFalse(flag *bool) bool { return flag != nil && !*flag }

// In a statusTable the first row that has a cause counts.
type statusTable []struct {
	status int
	causes []error
}

func (t statusTable) of(err error, fallback int) int {
	for _, row := range t {
		if slices.ContainsFunc(row.causes, func(cause error) bool { return errors.Is(err, cause) }) {
			return row.status
		}
	}
	return fallback
}

var statuses = statusTable{
	{http.StatusBadRequest, []error{api.ErrInvalid, api.ErrImageName, api.ErrImagePlatform, api.ErrImageLimit, api.ErrImageDigest, api.ErrImageTruncated}},
	{http.StatusNotFound, []error{api.ErrImageDenied, api.ErrNotFound, api.ErrImageNotFound, api.ErrClosed}},
	{http.StatusConflict, []error{
		api.ErrState, api.ErrExists, api.ErrInUse, api.ErrImageInUse, api.ErrWritableVolume, api.ErrStale, api.ErrCPU,
		api.ErrRootChanged, errors.ErrUnsupported,
	}},
	{http.StatusTooManyRequests, []error{api.ErrLimit}},
	{http.StatusBadGateway, []error{api.ErrRegistry}},
	{http.StatusGatewayTimeout, []error{api.ErrUnresponsive, context.DeadlineExceeded}},
	{http.StatusServiceUnavailable, []error{api.ErrHost, api.ErrDraining, context.Canceled}},
}

// describeError gives a failure its status.
func (s *Server) describeError(err error) *client.Error {
	if failure, ok := errors.AsType[*client.Error](err); ok {
		return failure
	}
	if errors.As(err, new(misdirected)) {
		return causedBy(nil, http.StatusMisdirectedRequest, err.Error())
	}
	if large, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return refuse(http.StatusRequestEntityTooLarge, "the request is over %d bytes", large.Limit)
	}
	if known, ok := errors.AsType[*rpc.Error](err); ok {
		return refuse(known.Code.Status(), "%v", err)
	}
	if errors.Is(err, api.ErrClosed) && s.stopping.Err() != nil {
		return errStopping
	}
	if errors.Is(err, api.ErrFull) {
		return because(reasonFull, causedBy(err, http.StatusServiceUnavailable, err.Error()))
	}
	for _, full := range []error{syscall.ENOSPC, syscall.EDQUOT, syscall.ENOMEM, syscall.EMFILE, syscall.ENFILE} {
		if errors.Is(err, full) {
			return because(reasonFull, causedBy(err, http.StatusServiceUnavailable, "the host is full: "+full.Error()))
		}
	}
	return causedBy(err, statuses.of(err, http.StatusInternalServerError), err.Error())
}

// messageForKeys returns what a key is told in place of words that may name the host's paths, resolver or proxy.
func messageForKeys(failure *client.Error) (message string, replaces bool) {
	switch {
	case failure.Status == http.StatusInternalServerError:
		return "the daemon failed, and its log says why", true
	case errors.Is(failure, api.ErrRegistry) && failure.Status == http.StatusBadGateway:
		return "the registry could not be reached, or kept failing; check the image's name, or try later", true
	}
	return "", false
}

// tell words a failure for the caller.
func (s *Server) tell(c *call, err error) *client.Error {
	failure := *s.describeError(err)
	isOperator := c.operator && c.r.Context().Value(operatorKey{}) == true
	if message, replaces := messageForKeys(&failure); replaces && !isOperator {
		failure.Message = message
	}
	return &failure
}

var guestStatuses = statusTable{
	{http.StatusBadRequest, []error{api.ErrCommandNotFound, api.ErrCannotRun}},
	{http.StatusNotFound, []error{fs.ErrNotExist, api.ErrNotFound}},
	{http.StatusConflict, []error{fs.ErrExist}},
	{http.StatusForbidden, []error{fs.ErrPermission, syscall.EROFS}},
	{http.StatusInsufficientStorage, []error{syscall.ENOSPC}},
}

// blameGuest keeps what a guest refused, or died of, from being taken for the host's failure.
func (b *sandbox) blameGuest(err error) error {
	file, isFile := errors.AsType[*fs.PathError](err)
	switch {
	case errors.As(err, new(*protocol.Error)), errors.Is(err, fs.ErrInvalid), isFile && isErrno(file.Err):
		return causedBy(err, guestStatuses.of(err, http.StatusBadRequest), err.Error())
	case err != nil && b.State() == api.Ended:
		return causedBy(err, http.StatusConflict, err.Error())
	}
	return err
}

func isErrno(err error) bool {
	_, ok := err.(syscall.Errno) //nolint:errorlint // only a guest's comes bare
	return ok
}
