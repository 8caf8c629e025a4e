package daemon

import (
	"net/http"
	"reflect"

	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/openapi"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/rpc"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

const (
	own     = wire.Prefix
	one     = "/sandboxes/{sandboxID}"
	command = one + "/commands/{pid}"
)

func frames[Message any]() openapi.Body {
	return openapi.Body{Media: wire.StreamType, Type: reflect.TypeFor[Message]()}
}

// routes is the whole API. Dispatch and the OpenAPI document both come from it.
func routes() []*route {
	const ok, created, done = http.StatusOK, http.StatusCreated, http.StatusNoContent
	tree, content := openapi.Body{Media: wire.StreamType}, openapi.Body{Media: openapi.Bytes}
	var all []*route
	add := func(tag string, access access, routes ...*route) {
		for _, r := range routes {
			r.Tag, r.access, r.Security = tag, access, schemes[access]
			all = append(all, r)
		}
	}
	add("E2B", byKey, e2bRoutes()...)
	add("E2B", byKey, e2bTemplateRoutes()...)
	add("E2B", byAnyone, uploadRoute())
	add("Bulkhead", byKey,
		handle("POST "+own+"/sandboxes", "Create a sandbox", created, (*Server).createSandbox).headers(headerOnce),
		handle("GET "+own+"/sandboxes", "List sandboxes, oldest first", ok, (*Server).listSandboxes),
		handle("GET "+own+one, "Describe a sandbox", ok, (*Server).describeSandbox),
		handle("DELETE "+own+one, "Remove a sandbox", done, (*Server).removeSandbox),
		handle("GET "+own+one+"/console", "Read the end of a guest's console", ok, (*Server).readConsole),
		handle("GET "+own+one+"/stats", "Read what a sandbox uses, and its devices' counters", ok, (*Server).readStats),
		handle("POST "+own+one+"/pause", "Stop a sandbox, and keep its memory", done, (*Server).pauseSandbox),
		handle("POST "+own+one+"/suspend", "Store a sandbox, and free its memory", done, (*Server).suspendSandbox),
		handle("POST "+own+one+"/resume", "Set a sandbox running", done, (*Server).resumeSandbox),
		handle("POST "+own+one+"/restart", "Boot a sandbox afresh on its own disk", done, (*Server).restartSandbox),
		handle("POST "+own+one+"/fork", "Fork a sandbox", created, (*Server).forkSandbox),
		handle("POST "+own+one+"/rollback", "Return a sandbox to a snapshot", done, (*Server).rollBack),
		handle("PUT "+own+one+"/timeout", "Give a sandbox a time to live from now, or with 0 no limit", done, (*Server).setTimeout),
		handle("GET "+own+one+"/denials", "List what the network's rules have denied", ok, (*Server).listDenials),
		handle("GET "+own+one+"/policy", "Get the network's rules", ok, (*Server).getPolicy),
		handle("PUT "+own+one+"/policy", "Replace the network's rules and secrets", done, (*Server).setPolicy),
		raw("GET "+own+one+"/ports/{port}", `With "Upgrade: tcp", become a connection to a guest's port`, http.StatusSwitchingProtocols, openapi.Body{}, (*Server).tunnel),
		raw("POST "+own+one+"/commands", "Start a command, and stream its input and output", ok, frames[wire.Progress](), (*Server).startCommand).takes(frames[wire.Command]()),
		handle("GET "+own+one+"/commands", "List the commands that are running, or have exited unseen", ok, (*Server).listCommands),
		raw("GET "+own+command+"/log", "Read the output that the guest has kept of a command", ok, frames[wire.Progress](), (*Server).readLog).query("follow"),
		raw("PUT "+own+command+"/input", "Write to a command's terminal, or to the input of one in the background", done, openapi.Body{}, (*Server).writeInput).takes(content).query("close"),
		raw("GET "+own+command, "Follow a command", ok, frames[wire.Progress](), (*Server).attachCommand),
		handle("DELETE "+own+command, "Kill a command and all that it started", done, (*Server).killCommand),
		handle("POST "+own+command+"/signal", "Signal a command's process group", done, (*Server).signalCommand),
		handle("PUT "+own+command+"/terminal", "Resize a command's terminal", done, (*Server).resizeCommand),
		raw("GET "+own+one+"/tree", "Copy a file or a folder out", ok, tree, (*Server).sendTree).query("path"),
		raw("PUT "+own+one+"/tree", "Copy a file or a folder in", done, openapi.Body{}, (*Server).receiveTree).takes(tree).query("path", "name"),
		raw("GET "+own+one+"/files", "Read a file", ok, content, (*Server).readFile).query("path"),
		raw("PUT "+own+one+"/files", "Write a file", done, openapi.Body{}, (*Server).writeFile).takes(content).query("path", "mode"),
		handle("POST "+own+one+"/snapshots", "Take a snapshot", created, (*Server).takeSnapshot),
		handle("GET "+own+"/snapshots", "List snapshots, oldest first", ok, (*Server).listSnapshots),
		handle("DELETE "+own+"/snapshots/{name}", "Remove a snapshot", done, (*Server).removeSnapshot),
		handle("POST "+own+"/volumes", "Create a volume", created, (*Server).createVolume),
		handle("GET "+own+"/volumes", "List volumes", ok, (*Server).listVolumes),
		handle("DELETE "+own+"/volumes/{name}", "Remove a volume", done, (*Server).removeVolume),
		raw("GET "+own+"/events", "Follow events, one to a line", ok, openapi.Body{Media: eventsType, Type: reflect.TypeFor[client.Event]()}, (*Server).followEvents).query("sandbox"),
	)
	add("Bulkhead", byKey, imageRoutes()...)
	add("Bulkhead", byKey, buildRoutes()...)
	add("Bulkhead", byKey, templateRoutes()...)
	add("Bulkhead", byKey, storeRoutes()...)
	add("Bulkhead", byOperator, operatorsImageRoutes()...)
	add("MCP", byKey, mcpRoutes()...)
	add("Bulkhead", byOperator,
		handle("POST "+own+"/drain", "Suspend every sandbox and start no more, as the operator", done, (*Server).startDrain),
		handle("DELETE "+own+"/drain", "Undo a drain, as the operator", done, (*Server).cancelDrain),
	)
	add("Guest", byToken, raw("GET /health", "Say whether a sandbox is running, or without one whether the daemon is", done, openapi.Body{}, (*Server).guestHealth).headers(headerSandbox))
	for _, r := range envd.Routes() {
		r.Headers = []string{headerSandbox}
		add("Guest", byToken, &route{Operation: r.Operation, serve: func(s *Server, c *call) error { return s.serveGuest(c, r) }})
	}
	add("Operations", byAnyone,
		handle("GET /healthz", "Say that the daemon is alive", done, func(*Server, *call, *none) (none, error) { return none{}, nil }),
		handle("GET /readyz", "Say whether it takes requests", done, (*Server).ready),
		raw("GET /openapi.json", "Get this document", ok, openapi.Body{Media: openapi.JSON, Type: reflect.TypeFor[map[string]any]()}, (*Server).serveOpenAPI),
	)
	add("Operations", byOperator, raw("GET /metrics", "Get Prometheus metrics, as the operator", ok, openapi.Body{Media: "text/plain"}, (*Server).serveMetrics))
	return all
}

var schemes = map[access][]string{byKey: {"key"}, byOperator: {"key"}, byToken: {"key", "token"}}

// OpenAPI returns the document that describes the API.
func OpenAPI() ([]byte, error) {
	document := openapi.Document{
		Title: "Bulkhead", Version: "1",
		Description: "The API of bulkhead serve. The Unix socket needs no key. A field or a query parameter that is not listed is refused. " +
			"A body of type " + wire.StreamType + " is a run of frames, which daemon.md describes. " +
			"A body of type " + rpc.StreamType + " is a run of Connect envelopes, and its schema is that of each message.",
		Schemes: map[string]string{"key": headerKey, "token": headerToken},
		Errors:  []reflect.Type{reflect.TypeFor[client.Error](), reflect.TypeFor[rpc.Error]()},
	}
	for _, r := range routes() {
		document.Operations = append(document.Operations, r.Operation)
	}
	return document.Encode()
}

func (s *Server) serveOpenAPI(c *call) error {
	document, err := s.document()
	if err == nil {
		c.w.Header().Set("Content-Type", openapi.JSON)
		_, err = c.w.Write(document)
	}
	return err
}
