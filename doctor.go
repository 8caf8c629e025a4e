package bulkhead

import (
	"context"

	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/hostcheck"
)

// Diagnose describes the host, and says what it lacks for an engine with this Config. If
// it lacks nothing that can be seen, the last checks take a sandbox through its life, in
// a state folder of their own and with a mock server on loopback.
func Diagnose(ctx context.Context, config Config) []Check {
	c, err := engine.WithDefaults(config)
	if err != nil {
		return []Check{failed("settings", err.Error(), "correct them")}
	}
	checks := hostcheck.Survey(&c)
	if hostcheck.Failed(checks) {
		return checks
	}
	return append(checks, tryLife(ctx, c)...)
}

func failed(name, problem, remedy string) Check {
	return Check{Name: name, Problem: problem, Remedy: remedy}
}
