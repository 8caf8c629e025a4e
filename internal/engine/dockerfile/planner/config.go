package planner

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/shell"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
)

var (
	// Docker takes an address and a host's port before the port, and ignores them.
	portForm       = regexp.MustCompile(`(?i)^(?:.*:)?(\d+)(?:-(\d+))?(?:/(tcp|udp|sctp)?)?$`)
	realTimeSignal = regexp.MustCompile(`^SIGRT(MIN(\+([1-9]|1[0-5]))?|MAX(-([1-9]|1[0-4]))?)$`)
)

// configure carries out an instruction that changes no file.
func (p *planner) configure(s *stage, c instructions.Command) error {
	config := &s.config
	switch c := c.(type) {
	case *instructions.EnvCommand:
		for _, pair := range c.Env {
			if err := s.vars.assign(pair.Key, pair.Value); err != nil {
				return err
			}
			s.env.set(pair.Key, pair.Value)
		}
	case *instructions.LabelCommand:
		for _, pair := range c.Labels {
			config.Labels[pair.Key] = pair.Value
		}
	case *instructions.CmdCommand:
		config.Cmd, s.hasCmd = s.command(c.ShellDependantCmdLine), true
	case *instructions.EntrypointCommand:
		config.Entrypoint = s.command(c.ShellDependantCmdLine)
		if !s.hasCmd {
			config.Cmd = nil // the base's were arguments of another program
		}
	case *instructions.VolumeCommand:
		if slices.Contains(c.Volumes, "") {
			return errors.New("a VOLUME cannot be empty")
		}
		for _, path := range c.Volumes {
			config.Volumes[path] = struct{}{}
		}
	case *instructions.StopSignalCommand:
		if !isSignal(c.Signal) {
			return fmt.Errorf("there is no signal %.100q", c.Signal)
		}
		config.StopSignal = c.Signal
	case *instructions.ExposeCommand:
		return p.expose(s, c.Ports)
	case *instructions.HealthCheckCommand:
		h := c.Health
		config.Healthcheck = &plan.Healthcheck{
			Test: h.Test, Interval: h.Interval, Timeout: h.Timeout, StartPeriod: h.StartPeriod, StartInterval: h.StartInterval, Retries: h.Retries,
		}
	case *instructions.UserCommand:
		config.User = c.User
	case *instructions.ShellCommand:
		config.Shell = c.Shell
	case *instructions.OnbuildCommand:
		config.OnBuild = append(config.OnBuild, c.Expression)
	case *instructions.MaintainerCommand:
		config.Author = c.Maintainer
	default:
		return unsupported("%s", "remove it", strings.ToUpper(c.Name()))
	}
	return nil
}

func isSignal(text string) bool {
	if number, err := strconv.Atoi(text); err == nil {
		return number > 0
	}
	name := "SIG" + strings.TrimPrefix(strings.ToUpper(text), "SIG")
	return unix.SignalNum(name) != 0 || realTimeSignal.MatchString(name)
}

// expose is the one instruction in which a variable may hold several words.
func (p *planner) expose(s *stage, words []string) error {
	for _, word := range words {
		expanded, err := s.vars.process(shell.NewLex(p.escape), word)
		if err != nil {
			return err
		}
		for _, text := range expanded.Words {
			first, last, protocol, ok := parsePorts(text)
			if !ok {
				return fmt.Errorf("%.100q is not a port; use PORT or FIRST-LAST, with or without /tcp, /udp or /sctp", text)
			}
			for port := first; port <= last; port++ {
				s.config.ExposedPorts[fmt.Sprintf("%d/%s", port, protocol)] = struct{}{}
			}
		}
	}
	return nil
}

func parsePorts(text string) (first, last uint64, protocol string, ok bool) {
	parts := portForm.FindStringSubmatch(text)
	if parts == nil {
		return 0, 0, "", false
	}
	first, badFirst := strconv.ParseUint(parts[1], 10, 16)
	last, badLast := strconv.ParseUint(cmp.Or(parts[2], parts[1]), 10, 16)
	return first, last, cmp.Or(strings.ToLower(parts[3]), "tcp"), badFirst == nil && badLast == nil && first <= last
}
