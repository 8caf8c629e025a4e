package daemon

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"syscall"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/rpc"
)

// The values of error_code. The first two are E2B's.
const (
	reasonFull     = "sandbox_capacity_unavailable"
	reasonMismatch = "idempotency_request_mismatch"
	reasonQuota    = "quota_exceeded"
	reasonRate     = client.ReasonRate
)

func refuse(status int, format string, args ...any) *client.Error {
	return &client.Error{Status: status, Message: fmt.Sprintf(format, args...)}
}

func because(reason string, failure *client.Error) error {
	failure.Reason = reason
	return failure
}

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

var statuses = []struct {
	status int
	causes []error
}{
	{http.StatusBadRequest, []error{bulkhead.ErrInvalid, bulkhead.ErrImageName, bulkhead.ErrImagePlatform, bulkhead.ErrImageLimit}},
	{http.StatusNotFound, []error{bulkhead.ErrNotFound, bulkhead.ErrImageNotFound, bulkhead.ErrClosed}},
	{http.StatusConflict, []error{
		bulkhead.ErrState, bulkhead.ErrExists, bulkhead.ErrInUse, bulkhead.ErrImageInUse, bulkhead.ErrWritableVolume, bulkhead.ErrStale, bulkhead.ErrCPU,
		bulkhead.ErrRootChanged, errors.ErrUnsupported,
	}},
	{http.StatusTooManyRequests, []error{bulkhead.ErrLimit}},
	{http.StatusGatewayTimeout, []error{bulkhead.ErrUnresponsive}},
	{http.StatusServiceUnavailable, []error{bulkhead.ErrHost, context.Canceled}},
}

// describeError words a failure for the caller.
func (s *Server) describeError(err error) *client.Error {
	if failure, ok := errors.AsType[*client.Error](err); ok {
		return failure
	}
	failure := &client.Error{Status: http.StatusInternalServerError, Message: err.Error()}
	if large, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return refuse(http.StatusRequestEntityTooLarge, "the request is over %d bytes", large.Limit)
	}
	if known, ok := errors.AsType[*rpc.Error](err); ok {
		failure.Status = known.Code.Status()
		return failure
	}
	if errors.Is(err, bulkhead.ErrClosed) && s.stopping.Err() != nil {
		return refuse(http.StatusServiceUnavailable, "the daemon is stopping")
	}
	if errors.Is(err, bulkhead.ErrFull) {
		return &client.Error{Status: http.StatusServiceUnavailable, Message: err.Error(), Reason: reasonFull}
	}
	for _, full := range []error{syscall.ENOSPC, syscall.EDQUOT, syscall.ENOMEM, syscall.EMFILE, syscall.ENFILE} {
		if errors.Is(err, full) {
			return &client.Error{Status: http.StatusServiceUnavailable, Message: "the host is full: " + full.Error(), Reason: reasonFull}
		}
	}
	for _, row := range statuses {
		for _, cause := range row.causes {
			if errors.Is(err, cause) {
				failure.Status = row.status
				return failure
			}
		}
	}
	return failure
}
