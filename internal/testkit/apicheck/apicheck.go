// Package apicheck is for tests. It holds a daemon's responses to the published
// OpenAPI document, with a validator that shares no code with the daemon.
package apicheck

import (
	"bytes"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers"
	"github.com/getkin/kin-openapi/routers/legacy"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type transport struct {
	t      testing.TB
	router routers.Router
	next   http.RoundTripper
}

// documents holds a loader for each path, since a load takes a second on an emulated host.
var documents sync.Map

// Transport fails the test if the document is not valid, if a request has no route in
// it, or if a response's status or JSON is not as it says.
func Transport(t testing.TB, document string, next http.RoundTripper) http.RoundTripper {
	load, _ := documents.LoadOrStore(document, sync.OnceValues(func() (routers.Router, error) {
		loaded, err := openapi3.NewLoader().LoadFromFile(document)
		if err != nil {
			return nil, err
		}
		return legacy.NewRouter(loaded)
	}))
	router, err := load.(func() (routers.Router, error))()
	require.NoError(t, err)
	return &transport{t, router, next}
}

func (c *transport) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := c.next.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	// The router would take a slash within a name for the end of a segment.
	routed := request.Clone(request.Context())
	routed.URL.Path, routed.URL.RawPath = request.URL.EscapedPath(), ""
	route, parameters, err := c.router.FindRoute(routed)
	if !assert.NoError(c.t, err, "%s %s", request.Method, request.URL) {
		return response, nil
	}
	if response.StatusCode < http.StatusBadRequest {
		assert.NotNil(c.t, route.Operation.Responses.Status(response.StatusCode), "%s %s gave %s", request.Method, route.Path, response.Status)
	}
	if !strings.HasPrefix(response.Header.Get("Content-Type"), "application/json") {
		return response, nil
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return nil, err
	}
	assert.NoError(c.t, openapi3filter.ValidateResponse(request.Context(), (&openapi3filter.ResponseValidationInput{
		RequestValidationInput: &openapi3filter.RequestValidationInput{Request: request, PathParams: parameters, Route: route},
		Status:                 response.StatusCode, Header: response.Header,
	}).SetBodyBytes(body)), "%s %s", request.Method, route.Path)
	checked := *response
	checked.Body = io.NopCloser(bytes.NewReader(body))
	return &checked, nil
}
