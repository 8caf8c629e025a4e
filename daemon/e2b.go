package daemon

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

const (
	e2bRunning = "running"
	e2bPaused  = "paused"
	e2bTimeout = 5 * time.Minute
)

type e2bCreate struct {
	Template        string `json:"templateID"`
	Timeout         *int64 `json:"timeout,omitempty"`
	CPUs            int    `json:"cpuCount,omitempty"`
	MemoryMB        int32  `json:"memoryMB,omitempty"`
	AutoPause       bool   `json:"autoPause,omitempty"`
	AutoPauseMemory *bool  `json:"autoPauseMemory,omitempty"`
	AutoResume      *struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume,omitempty"`
	Retention *int64            `json:"pausedRetentionSeconds,omitempty"`
	Internet  *bool             `json:"allow_internet_access,omitempty"`
	Network   e2bNetwork        `json:"network,omitzero"`
	Metadata  map[string]string `json:"metadata,omitempty"`
	Env       map[string]string `json:"envVars,omitempty"`
	Volumes   []e2bMount        `json:"volumeMounts,omitempty"`
	// Secure has no effect, at E2B either: every sandbox needs its token.
	Secure *bool `json:"secure,omitempty"`
	// MCP is for a gateway in the template, which the SDK itself starts with it.
	MCP map[string]any `json:"mcp,omitempty"`
}

type e2bMount struct {
	Name string `json:"name"`
	Path string `json:"path"`
}

type e2bIdentity struct {
	Template string `json:"templateID"`
	ID       string `json:"sandboxID"`
	// Client is required by the SDKs, which do not use it.
	Client   string `json:"clientID"`
	Version  string `json:"envdVersion"`
	CPUs     int    `json:"cpuCount"`
	MemoryMB int64  `json:"memoryMB"`
	Domain   string `json:"domain"`
}

// e2bAccess is what an SDK needs to use a sandbox.
type e2bAccess struct {
	e2bIdentity
	Token     string `json:"envdAccessToken"`
	PortToken string `json:"trafficAccessToken,omitempty"`
}

type e2bSandbox struct {
	e2bIdentity
	State     string            `json:"state"`
	Started   time.Time         `json:"startedAt"`
	Ends      time.Time         `json:"endAt"`
	DiskMB    int64             `json:"diskSizeMB"`
	Retention *int64            `json:"pausedRetentionSeconds"`
	Expires   *time.Time        `json:"expiresAt"`
	Metadata  map[string]string `json:"metadata,omitempty"`
	Volumes   []e2bMount        `json:"volumeMounts,omitempty"`
	Network   *e2bNetwork       `json:"network,omitempty"`
	PauseMode string            `json:"pauseMode,omitempty"`
	Lifecycle struct {
		AutoResume bool   `json:"autoResume"`
		OnTimeout  string `json:"onTimeout"`
	} `json:"lifecycle"`
}

// e2bState returns "" for a sandbox that has ended, which to E2B does not exist.
func (b *sandbox) e2bState() string {
	switch state, life := b.Life(); {
	case state == api.Running || state == api.Suspended && !life.IsParked():
		return e2bRunning
	case state == api.Paused || state == api.Suspended:
		return e2bPaused
	}
	return ""
}

func (b *sandbox) e2bIdentity(info *api.Info) e2bIdentity {
	// Given no domain, the SDKs would put the sandbox's ID in names under E2B's own.
	return e2bIdentity{b.template(info), info.ID, "bulkhead", envd.Version, info.CPUs, info.Memory >> 20, cmp.Or(b.server.config.Domain, "invalid")}
}

func (b *sandbox) e2bAccess() e2bAccess {
	// Even with public ports, the code interpreter's needs a token.
	return e2bAccess{b.e2bIdentity(new(b.Info())), b.currentToken(forGuest), b.currentToken(forPorts)}
}

func (b *sandbox) e2bDescribe() e2bSandbox {
	info := b.Info()
	_, life := b.Life()
	out := e2bSandbox{
		e2bIdentity: b.e2bIdentity(&info), State: b.e2bState(), Started: info.Created, DiskMB: info.Disk >> 20,
		Ends: cmp.Or(life.Parked, life.Deadline, info.Created.Add(api.MaxTimeout)), Metadata: info.Labels, Volumes: b.first.Volumes,
	}
	if info.Recover != 0 {
		out.Metadata = map[string]string{labelRecover: info.Recover.String()}
		maps.Copy(out.Metadata, info.Labels)
		if !info.WentBack.IsZero() {
			out.Metadata[labelWentBack] = info.WentBack.Format(time.RFC3339)
		}
	}
	out.Lifecycle.AutoResume, out.Lifecycle.OnTimeout = life.AutoResume, "kill"
	if life.SuspendOnTimeout {
		out.Lifecycle.OnTimeout = "pause"
	}
	if life.FilesOnly {
		out.PauseMode = "filesystem"
	} else if out.State == e2bPaused {
		out.PauseMode = "full"
	}
	if life.Retention != 0 {
		out.Retention = new(int64(life.Retention / time.Second))
	}
	if life.Retention != 0 && life.IsParked() {
		out.Expires = new(life.Due())
	}
	return out
}

// seconds reads a length of time. E2B's zero means at once, where the engine's means never.
func seconds(given *int64, fallback time.Duration) (time.Duration, error) {
	if given == nil {
		return fallback, nil
	}
	if *given < 0 || *given > int64(api.MaxTimeout/time.Second) {
		return 0, engine.CheckTimeout(-1)
	}
	return max(time.Duration(*given)*time.Second, 1), nil
}

func (s *Server) e2bCreate(c *call, in *e2bCreate) (out e2bAccess, err error) {
	o := &order{
		spec:   api.Spec{CPUs: in.CPUs, Memory: int64(in.MemoryMB) << 20, Labels: in.Metadata, SuspendOnTimeout: in.AutoPause},
		record: record{PublicPorts: !isFalse(in.Network.PublicTraffic), HostMask: in.Network.HostMask},
	}
	o.spec.AutoResume = in.AutoResume != nil && in.AutoResume.Enabled
	o.filesOnTimeout = in.AutoPause && isFalse(in.AutoPauseMemory)
	if o.filesOnTimeout && o.spec.AutoResume {
		return out, invalid(`a pause that keeps no memory is never resumed by a request; leave out "autoResume" or "autoPauseMemory"`)
	}
	o.asked = in.Template
	if text, asks := in.Metadata[labelRecover]; asks {
		if o.spec.Recover, err = time.ParseDuration(text); err != nil {
			return out, invalid("the metadata %s is the time between checkpoints, such as 30s", labelRecover)
		}
		o.spec.Labels = maps.Clone(in.Metadata)
		delete(o.spec.Labels, labelRecover)
	}
	var badTimeout, badRetention, badEnv error
	o.spec.Timeout, badTimeout = seconds(in.Timeout, e2bTimeout)
	o.retention, badRetention = seconds(in.Retention, 0)
	o.spec.Env, badEnv = envd.Environment(in.Env)
	rules, badNetwork := s.translate(&in.Network.e2bEgress, in.Internet)
	if err := cmp.Or(badTimeout, badRetention, badEnv, badNetwork, checkHostMask(in.Network.HostMask), refuseOptions(
		option{`"exposeLocalhostPorts": false`, isFalse(in.Network.LocalhostPorts)},
	)); err != nil {
		return out, err
	}
	template := cmp.Or(in.Template, defaultTemplate)
	found, err := s.useTemplate(c.caller, o, template)
	if !found && err == nil {
		o.spec.Image = template
		if !s.mayNameImage(c.caller, template) {
			err = refuse(http.StatusNotFound, "%.200q is not a snapshot, a template, or an image in a registry that the operator allows", template)
		}
	}
	for _, m := range in.Volumes[:min(len(in.Volumes), maxMounts)] {
		err = cmp.Or(err, s.mount(c.caller, o, m.Name, m.Path, false))
	}
	// A device is there whenever a later update could use it.
	asked := len(in.Network.Allow) > 0
	if err == nil && (asked || !o.noNetwork && (len(s.ceiling.allow) > 0 || o.spec.Snapshot != "")) {
		o.spec.Policy, err = s.ceiling.policy(c.caller, rules)
	}
	if err != nil {
		return out, err
	}
	b, err := s.create(c, o, in)
	if err != nil {
		return out, err
	}
	return b.e2bAccess(), nil
}

// exists refuses a sandbox that has ended, and says why it did.
func (b *sandbox) exists() error {
	if err := b.Err(); err != nil {
		return refuse(http.StatusNotFound, "sandbox %s has ended: %v", b.ID(), err)
	}
	return nil
}

func (s *Server) e2bDescribe(c *call, _ *none) (e2bSandbox, error) {
	out, rules := c.box.e2bDescribe(), wire.Rules(c.box.Policy())
	out.Network = &e2bNetwork{e2bEgress: e2bEgress{Allow: rules.Allow, Deny: rules.Deny}, PublicTraffic: new(c.box.first.PublicPorts), HostMask: c.box.first.HostMask}
	return out, c.box.exists()
}

// parseMetadata reads a filter. The SDKs escape each name and value, and then the pairs.
func parseMetadata(text string) (map[string]string, error) {
	pairs, err := url.ParseQuery(text)
	filter := map[string]string{}
	for name, values := range pairs {
		name, badName := url.PathUnescape(name)
		value, badValue := url.PathUnescape(values[0])
		filter[name], err = value, cmp.Or(err, badName, badValue)
	}
	if err != nil {
		return nil, invalid("the metadata filter is malformed: %.200v", err)
	}
	return filter, nil
}

func (s *Server) e2bList(c *call, _ *none) ([]e2bSandbox, error) {
	query := c.r.URL.Query()
	filter, err := parseMetadata(query.Get("metadata"))
	if err != nil {
		return nil, err
	}
	states := strings.Split(cmp.Or(strings.Join(query["state"], ","), e2bRunning+","+e2bPaused), ",")
	if slices.ContainsFunc(states, func(state string) bool { return state != e2bRunning && state != e2bPaused }) {
		return nil, invalid("a state is %s or %s", e2bRunning, e2bPaused)
	}
	var after time.Time
	if text := query.Get("startedAfter"); text != "" && after.UnmarshalText([]byte(text)) != nil {
		return nil, invalid("startedAfter is not an RFC 3339 time")
	}
	found, err := page(c, slices.DeleteFunc(s.owned(c), func(b *sandbox) bool {
		metadata, template := b.Info().Labels, b.first.Template
		for name, want := range filter {
			if value, ok := metadata[name]; !ok || value != want {
				return true
			}
		}
		return !slices.Contains(states, b.e2bState()) || b.created.Before(after) || cmp.Or(query.Get("template"), template) != template
	}), (*sandbox).position)
	return convert(found, (*sandbox).e2bDescribe), err
}

type e2bConnect struct {
	Timeout *int64 `json:"timeout,omitempty"`
	Memory  *bool  `json:"memory,omitempty"`
}

// e2bConnect never shortens the time that a running sandbox has.
func (s *Server) e2bConnect(c *call, in *e2bConnect) (e2bAccess, error) {
	b := c.box
	timeout, err := seconds(in.Timeout, e2bTimeout)
	if err := cmp.Or(err, b.exists()); err != nil {
		return e2bAccess{}, err
	}
	reboot := isFalse(in.Memory) && b.e2bState() == e2bPaused
	if reboot {
		if err := b.Restart(c.seenThrough()); err != nil {
			return e2bAccess{}, err
		}
	}
	err = b.ResumeAnd(c.seenThrough(), func(wasParked bool, life *engine.Life, tenant *json.RawMessage) {
		if !life.Deadline.IsZero() && (wasParked || reboot || time.Until(life.Deadline) < timeout) {
			life.Grant(timeout)
		}
		if r := decodeRecord(*tenant); r.Seed == "" {
			r.Seed = rand.Text()
			*tenant = r.encode()
		}
	})
	return b.e2bAccess(), err
}

type e2bTimeoutRequest struct {
	Timeout *int64 `json:"timeout"`
}

func (s *Server) e2bSetTimeout(c *call, in *e2bTimeoutRequest) (none, error) {
	timeout, err := seconds(in.Timeout, 0)
	if in.Timeout == nil {
		err = invalid("the timeout is missing")
	}
	if err := cmp.Or(err, c.box.exists()); err != nil {
		return none{}, err
	}
	return none{}, c.box.Amend(c.ctx, func(life *engine.Life, _ *json.RawMessage) { life.Grant(timeout) })
}

type e2bRetentionRequest struct {
	Retention *int64 `json:"pausedRetentionSeconds"`
}

func (s *Server) e2bSetRetention(c *call, in *e2bRetentionRequest) (none, error) {
	retention, err := seconds(in.Retention, 0)
	if err := cmp.Or(err, c.box.exists()); err != nil {
		return none{}, err
	}
	return none{}, c.box.Amend(c.ctx, func(life *engine.Life, _ *json.RawMessage) { life.Retention = retention })
}

type e2bPauseRequest struct {
	Memory  *bool `json:"memory,omitempty"`
	Healthy bool  `json:"requireHealthyGuest,omitempty"`
}

func (s *Server) e2bPause(c *call, in *e2bPauseRequest) (none, error) {
	b := c.box
	if err := cmp.Or(b.exists(), refuseOptions(option{`"requireHealthyGuest"`, in.Healthy})); err != nil {
		return none{}, err
	}
	suspend := b.Suspend
	if isFalse(in.Memory) {
		suspend = b.SuspendFiles
	}
	parked, err := suspend(c.seenThrough())
	switch {
	case err == nil && !parked:
		err = refuse(http.StatusConflict, "sandbox %s is paused already", b.ID())
	case err != nil && s.describeError(err).Status == http.StatusConflict:
		err = refuse(http.StatusServiceUnavailable, "%v", err) // the SDKs take 409 for success
	}
	return none{}, err
}

type e2bForkRequest struct {
	Timeout *int64 `json:"timeout,omitempty"`
	Count   *int   `json:"count,omitempty"`
}

type e2bFork struct {
	Sandbox e2bAccess `json:"sandbox"`
}

func (s *Server) e2bFork(c *call, in *e2bForkRequest) ([]e2bFork, error) {
	timeout, err := seconds(in.Timeout, e2bTimeout)
	if err := cmp.Or(err, c.box.exists()); err != nil {
		return nil, err
	}
	forks, err := s.fork(c, *cmp.Or(in.Count, new(1)), timeout)
	return convert(forks, func(b *sandbox) e2bFork { return e2bFork{b.e2bAccess()} }), err
}
