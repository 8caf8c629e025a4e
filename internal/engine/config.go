package engine

import (
	"cmp"
	"fmt"
	"log/slog"
	"path/filepath"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
)

const maxSpares = 256

// WithDefaults checks c, and fills in what it leaves out.
func WithDefaults(c setup.Config) (_ setup.Config, err error) {
	if c.Spares > maxSpares {
		return c, fmt.Errorf("%w number of spares %d: the limit is %d", api.ErrInvalid, c.Spares, maxSpares)
	}
	if c.MemoryLimit < 0 || c.MemoryLimit > 0 && (c.MemoryLimit < minMemory || c.NoCgroups) {
		return c, fmt.Errorf("%w memory limit of %d bytes: it is at least %d MiB, and needs cgroups", api.ErrInvalid, c.MemoryLimit, minMemory>>20)
	}
	if c.Timeout < 0 {
		return c, fmt.Errorf("%w timeout %v", api.ErrInvalid, c.Timeout)
	}
	if c.Idle < 0 || c.MaxSandboxes < 0 || c.MaxMemory < 0 {
		return c, fmt.Errorf("%w settings: Idle, MaxSandboxes and MaxMemory cannot be negative", api.ErrInvalid)
	}
	if err := gateway.Check(&c.Upstream); err != nil {
		return c, fmt.Errorf("%w upstream settings: %w", api.ErrInvalid, err)
	}
	if c.CPUModel, err = parseModel(c.CPUModel); err != nil {
		return c, err
	}
	if c.AssetsDir == "" {
		c.AssetsDir = assets.DefaultDir()
	}
	c.StateDir = cmp.Or(c.StateDir, setup.DefaultStateDir)
	c.Spares = max(cmp.Or(c.Spares, 2), 0)
	c.Timeout = cmp.Or(c.Timeout, time.Minute)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.AssetsDir, err = filepath.Abs(c.AssetsDir)
	return c, err
}
