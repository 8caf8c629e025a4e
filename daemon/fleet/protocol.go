package fleet

import (
	"crypto/sha256"
	"fmt"
	"net"
	"net/http"
	"strings"
)

// A router passes a client's request on as it is, with some of these headers. Neither a client nor a
// guest can send or see one. Routers and workers of two releases meet in a rollout, so none changes its meaning.
const (
	headerPrefix = "Bulkhead-Fleet-"

	// HeaderFor names the worker that is meant, since an address can pass to another.
	HeaderFor = headerPrefix + "For"
	// HeaderClient has the client's address, and HeaderSecure is set if it used TLS.
	HeaderClient = headerPrefix + "Client"
	HeaderSecure = headerPrefix + "Secure"
	// HeaderElsewhere has the [Usage] of the request's key on the other workers.
	HeaderElsewhere = headerPrefix + "Elsewhere"
	// HeaderRole says why this worker was asked.
	HeaderRole = headerPrefix + "Role"

	// HeaderTry comes with status 421, and names the worker to ask, or is [Anyone]. Nothing has been done.
	HeaderTry = headerPrefix + "Try"
	// HeaderRefused marks a failure that left nothing changed, and that another worker might not have.
	HeaderRefused = headerPrefix + "Refused"
	// HeaderReport has the worker's load after a change, and then the [Usage] of the request's key.
	HeaderReport = headerPrefix + "Report"
	// HeaderFound answers [RoleFind]. For a signed URL it has the sandbox's ID.
	HeaderFound = headerPrefix + "Found"

	// Anyone is for a sandbox that is on its way between workers.
	Anyone = "any"
)

// The values of HeaderRole.
const (
	// RoleAny is for what any worker can serve.
	RoleAny = "any"
	// RolePart asks for this worker's share of an answer, and RoleStored also for that of the remote store.
	RolePart   = "part"
	RoleStored = "stored"
	// RoleFind asks only whether the request is for a sandbox that this worker has: one that its signed
	// URL opens, or that its idempotency key made. The answer is otherwise 421.
	RoleFind = "find"
)

// The routes that only peers have.
const (
	StatusPath = "/bulkhead/fleet/status"
	// ResumePath is followed by the ID of a sandbox that a drain or a loss has stopped.
	ResumePath = "/bulkhead/fleet/resume/"
)

// The headers by which E2B's SDKs name a sandbox and its port.
const (
	HeaderSandbox = "E2B-Sandbox-Id"
	HeaderPort    = "E2B-Sandbox-Port"
)

// Strip removes the fleet's headers from h, and returns them.
func Strip(h http.Header) http.Header {
	stripped := http.Header{}
	for name, values := range h {
		if strings.HasPrefix(name, headerPrefix) {
			stripped[name] = values
			delete(h, name)
		}
	}
	return stripped
}

// Status is what a worker says of itself.
type Status struct {
	// Load is the share of its tightest limit that is taken, and Step what one more sandbox might add.
	Load float64 `json:"load"`
	Step float64 `json:"step"`
	// Draining is set from the start of a drain, and Gone once there is nothing left to ask it for.
	Draining bool `json:"draining,omitempty"`
	Gone     bool `json:"gone,omitempty"`
	// Roots has a [RootTag] for each that it has lately started a sandbox from.
	Roots []string `json:"roots,omitempty"`
	// Usage is by the name of a key.
	Usage map[string]Usage `json:"usage,omitempty"`
}

// Usage is what some sandboxes take of a quota.
type Usage struct{ Sandboxes, CPUs, Memory, Disk int64 }

// Add adds more to u.
func (u *Usage) Add(more Usage) {
	*u = Usage{u.Sandboxes + more.Sandboxes, u.CPUs + more.CPUs, u.Memory + more.Memory, u.Disk + more.Disk}
}

func (u Usage) String() string { return fmt.Sprint(u.Sandboxes, u.CPUs, u.Memory, u.Disk) }

// ParseUsage returns zero for nothing.
func ParseUsage(text string) (u Usage) {
	if text != "" {
		_, _ = fmt.Sscan(text, &u.Sandboxes, &u.CPUs, &u.Memory, &u.Disk) // a peer wrote it
	}
	return u
}

// RootTag stands for a key's name for an image, a snapshot or a template.
func RootTag(key, name string) string {
	return fmt.Sprintf("%.6x", sha256.Sum256([]byte(key+" "+name)))
}

// Addressee returns the sandbox and the port that a request is for, if any. A host
// name wins over headers, so that a guest's page cannot reach the API on its own origin.
func Addressee(r *http.Request, domain string) (id, port string) {
	if domain != "" {
		label, ok := strings.CutSuffix(hostName(r.Host), "."+hostName(domain))
		if port, id, _ := strings.Cut(label, "-"); ok && id != "" && port != "" && strings.Trim(port, "0123456789") == "" {
			return id, port
		}
	}
	return r.Header.Get(HeaderSandbox), r.Header.Get(HeaderPort)
}

func hostName(address string) string {
	if host, _, err := net.SplitHostPort(address); err == nil {
		address = host
	}
	return strings.TrimSuffix(strings.ToLower(address), ".")
}
