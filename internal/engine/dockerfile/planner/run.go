package planner

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
)

func (p *planner) run(s *stage, c *instructions.RunCommand) (*plan.Run, error) {
	switch {
	case instructions.GetNetwork(c) == instructions.NetworkHost:
		return nil, unsupported("--network=host", "allow what the step needs in the build's policy")
	case instructions.GetSecurity(c) == instructions.SecurityInsecure:
		return nil, unsupported("--security=insecure", "remove it, since a step has a kernel of its own")
	case len(instructions.GetDevices(c)) > 0:
		return nil, unsupported("--device", "a sandbox has none of the host's devices")
	}
	run := &plan.Run{
		Env: s.vars.pairs(), Proxies: p.proxyEnv(), User: s.config.User, Dir: s.absolute("."),
		NoNetwork: instructions.GetNetwork(c) == instructions.NetworkNone,
	}
	line := c.ShellDependantCmdLine
	if len(c.Files) > 0 {
		text, alone := withDocuments(c)
		line.CmdLine = []string{text}
		if alone && strings.HasPrefix(text, "#!") {
			run.Script = text
		}
	}
	if len(line.CmdLine) == 0 {
		return nil, errors.New("RUN needs a command")
	}
	if run.Script == "" {
		run.Args = s.command(line)
	}

	caches := map[string]bool{}
	for _, m := range instructions.GetMounts(c) {
		mount, err := p.mount(s, m)
		if err != nil {
			return nil, err
		}
		if mount == nil {
			continue
		}
		run.Mounts = append(run.Mounts, *mount)
		if mount.Type == plan.Cache {
			caches[mount.ID] = true
		}
	}
	if len(caches) > api.MaxVolumes {
		return nil, unsupported("a step with more than %d caches", "split it, or let some share a folder", api.MaxVolumes)
	}
	return run, nil
}

// withDocuments returns what the shell is to run. A here-document that is alone on the line
// is the script itself. Any other is put back after the line, for the shell to read.
func withDocuments(c *instructions.RunCommand) (text string, alone bool) {
	line := strings.Join(c.CmdLine, " ")
	if first := c.Files[0]; parser.MustParseHeredoc(line) != nil {
		if first.Chomp {
			return parser.ChompHeredocContent(first.Data), true
		}
		return first.Data, true
	}
	lines := []string{line}
	for _, file := range c.Files {
		lines = append(lines, file.Data+file.Name)
	}
	return strings.Join(lines, "\n"), false
}

// mount returns nil for a secret that is neither given nor required.
func (p *planner) mount(s *stage, m *instructions.Mount) (_ *plan.Mount, err error) {
	mount := &plan.Mount{Type: string(m.Type), Target: s.absolute(m.Target), ReadOnly: m.ReadOnly, Size: m.SizeLimit}
	if m.UID != nil {
		mount.UID = uint32(*m.UID)
	}
	if m.GID != nil {
		mount.GID = uint32(*m.GID)
	}
	if m.Mode != nil {
		mount.Mode = new(uint32(*m.Mode))
	}
	switch m.Type {
	case instructions.MountTypeSSH:
		return nil, unsupported("--mount=type=ssh", "mount a key with type=secret, or use a token over HTTPS")
	case instructions.MountTypeSecret:
		return p.secret(mount, m)
	case instructions.MountTypeCache:
		mount.ID, mount.Sharing = cmp.Or(m.CacheID, path.Clean(m.Target)), string(m.CacheSharing)
	case instructions.MountTypeBind:
		mount.From.Context = true
	}
	if mount.Target == "/" {
		return nil, errors.New("a mount needs a target other than /")
	}
	mount.Path = path.Join("/", m.Source)
	if m.From != "" {
		mount.From, err = p.source(s, m.From)
	}
	return mount, err
}

func (p *planner) secret(mount *plan.Mount, m *instructions.Mount) (*plan.Mount, error) {
	mount.ID = cmp.Or(m.Source, m.CacheID, path.Base(m.Target))
	switch {
	case m.Env != nil && (*m.Env == "" || strings.Contains(*m.Env, "=")):
		return nil, fmt.Errorf("%.100q cannot be a variable's name", *m.Env)
	case m.Env != nil:
		mount.Env = *m.Env
		if m.Target == "" {
			mount.Target = ""
		}
	case m.Target == "":
		mount.Target = "/run/secrets/" + path.Base(mount.ID)
	}
	if slices.Contains(p.Secrets, mount.ID) {
		return mount, nil
	}
	if m.Required {
		return nil, fmt.Errorf("the secret %.100q is required; give it with --mount-secret", mount.ID)
	}
	return nil, nil
}

// absolute reads a path from the working folder.
func (s *stage) absolute(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join("/", s.config.WorkingDir, name)
}
