package daemon

import "net/http"

// e2bRoutes is E2B's API for sandboxes, snapshots and volumes.
func e2bRoutes() []*route {
	const ok, created, done = http.StatusOK, http.StatusCreated, http.StatusNoContent
	return []*route{
		handle("POST /v2/sandboxes", "Create a sandbox", created, (*Server).e2bCreate).headers(headerOnce),
		handle("POST /sandboxes", "Create a sandbox, for older SDKs", created, (*Server).e2bCreate).headers(headerOnce),
		handle("GET /v2/sandboxes", "List sandboxes, newest first", ok, (*Server).e2bList).
			query("metadata", "state", "template", "startedAfter", "order", "limit", "nextToken"),
		handle("GET "+one, "Describe a sandbox", ok, (*Server).e2bDescribe),
		handle("DELETE "+one, "Remove a sandbox", done, (*Server).removeSandbox),
		handle("POST /v2"+one+"/connect", "Resume a sandbox if need be, and get its token", ok, (*Server).e2bConnect),
		handle("POST "+one+"/connect", "Connect, for older SDKs", ok, (*Server).e2bConnect),
		handle("POST "+one+"/timeout", "Set the deadline", done, (*Server).e2bSetTimeout),
		handle("POST "+one+"/pause", "Suspend a sandbox", done, (*Server).e2bPause),
		handle("PUT "+one+"/paused-retention", "Set how long a sandbox may stay suspended", done, (*Server).e2bSetRetention),
		handle("POST "+one+"/fork", "Fork a sandbox", created, (*Server).e2bFork),
		handle("PUT "+one+"/network", "Replace the network's rules", done, (*Server).e2bSetNetwork),
		handle("GET "+one+"/metrics", "Sample a sandbox's use, and list the samples", ok, (*Server).e2bMetrics).query("start", "end"),
		handle("GET /v2"+one+"/logs", "Read a sandbox's log", ok, (*Server).e2bLogs).query("cursor", "limit", "direction", "level", "search"),
		handle("GET "+one+"/logs", "Read the log as lines, for the CLI", ok, (*Server).e2bLogLines).query("start", "limit"),
		handle("POST "+one+"/snapshots", "Take a snapshot", created, (*Server).e2bTakeSnapshot),
		handle("GET /snapshots", "List snapshots, newest first", ok, (*Server).e2bSnapshots).query("sandboxID", "name", "limit", "nextToken"),
		handle("POST /volumes", "Create a volume", created, (*Server).e2bCreateVolume),
		handle("GET /volumes", "List volumes", ok, (*Server).e2bVolumes),
		handle("GET /volumes/{name}", "Describe a volume", ok, (*Server).e2bVolume),
		handle("DELETE /volumes/{name}", "Remove a volume", done, (*Server).removeVolume),
	}
}
