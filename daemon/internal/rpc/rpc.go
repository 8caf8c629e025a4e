// Package rpc is the wire format of E2B's guest-side API: the Connect protocol,
// version 1, with JSON bodies, and the messages for processes and files. It does not
// trust a request.
package rpc

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
)

const (
	// StreamType is the media type of a run of envelopes.
	StreamType = "application/connect+json"
	// MaxMessage bounds one JSON message, on any route.
	MaxMessage = 8 << 20

	headerSize = 5 // flags, and a big-endian length
	flagEnd    = 2
)

// Code is one of Connect's error codes.
type Code string

// The codes in use.
const (
	InvalidArgument    Code = "invalid_argument"
	NotFound           Code = "not_found"
	AlreadyExists      Code = "already_exists"
	PermissionDenied   Code = "permission_denied"
	ResourceExhausted  Code = "resource_exhausted"
	FailedPrecondition Code = "failed_precondition"
	DeadlineExceeded   Code = "deadline_exceeded"
	Unavailable        Code = "unavailable"
	Internal           Code = "internal"
)

// Status returns the HTTP status that Connect pairs with the code.
func (c Code) Status() int {
	switch c {
	case InvalidArgument, FailedPrecondition:
		return http.StatusBadRequest
	case NotFound:
		return http.StatusNotFound
	case AlreadyExists:
		return http.StatusConflict
	case PermissionDenied:
		return http.StatusForbidden
	case ResourceExhausted:
		return http.StatusTooManyRequests
	case DeadlineExceeded:
		return http.StatusGatewayTimeout
	case Unavailable:
		return http.StatusServiceUnavailable
	}
	return http.StatusInternalServerError
}

// Error is how a call fails.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
	// Reason is Bulkhead's addition, for causes that share a code.
	Reason string `json:"error_code,omitempty"`
}

func (e *Error) Error() string { return e.Message }

// Errorf makes an [*Error].
func Errorf(code Code, format string, args ...any) *Error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// Decode reads a request. It refuses a field that it does not know, by name, so
// that no option is ever ignored. No data at all is an empty object.
func Decode(data []byte, request any) error {
	if err := checkBounds(data); err != nil {
		return err
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(request)
	if err == io.EOF {
		return nil
	}
	if err == nil {
		if _, err := decoder.Token(); err == io.EOF {
			return nil
		}
		return Errorf(InvalidArgument, "the request goes on after its JSON value")
	}
	if name, ok := strings.CutPrefix(err.Error(), "json: unknown field "); ok {
		return Errorf(InvalidArgument, "the option %.100s is not supported", name)
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return Errorf(InvalidArgument, "the field %.100q cannot be the %.100s given", wrong.Field, wrong.Value)
	}
	return Errorf(InvalidArgument, "the request is malformed: %.200v", err)
}

type trailer struct {
	Error *Error `json:"error,omitempty"`
}

// Write sends one message of a stream.
func Write(w io.Writer, message any) error { return write(w, 0, message) }

// End ends a stream of replies, with a failure or with nil.
func End(w io.Writer, failure *Error) error { return write(w, flagEnd, trailer{failure}) }

func write(w io.Writer, flags byte, message any) error {
	envelope := bytes.NewBuffer([]byte{flags, 0, 0, 0, 0})
	if err := json.NewEncoder(envelope).Encode(message); err != nil {
		return err
	}
	binary.BigEndian.PutUint32(envelope.Bytes()[1:], uint32(envelope.Len()-headerSize))
	_, err := w.Write(envelope.Bytes())
	return err
}

// Read returns the next message of a stream. After the last it returns io.EOF, or
// the failure that the stream ended with.
func Read(r io.Reader) ([]byte, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return nil, err
	}
	flags, size := header[0], int64(binary.BigEndian.Uint32(header[1:]))
	if flags&^flagEnd != 0 {
		return nil, Errorf(InvalidArgument, "compressed messages are not supported")
	}
	if size > MaxMessage {
		return nil, Errorf(ResourceExhausted, "a message has %d bytes, and the limit is %d", size, MaxMessage)
	}
	// Memory follows what arrives, and not what the header claims.
	data, err := io.ReadAll(io.LimitReader(r, size))
	switch {
	case err != nil:
		return nil, err
	case int64(len(data)) < size:
		return nil, io.ErrUnexpectedEOF
	case flags == 0:
		return data, nil
	}
	var end trailer
	if err := json.Unmarshal(data, &end); err != nil {
		return nil, Errorf(InvalidArgument, "the stream's end is malformed: %v", err)
	}
	if end.Error != nil {
		return nil, end.Error
	}
	return nil, io.EOF
}
