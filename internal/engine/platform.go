package engine

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
)

// Platform returns a short text that changes with the CPU that guests of a model are offered,
// with their kernel, and with their agent.
func (e *Engine) Platform(cpuModel string) (string, error) {
	host, err := e.machines()
	if err != nil {
		return "", err
	}
	shape := shapeOf(&api.Spec{CPUModel: cpuModel}, e.config.CPUModel)
	cpu, err := host.CPU(&shape)
	if err != nil {
		return "", err
	}
	files := &bootFiles{}
	defer files.release()
	if err := e.openAssets(files); err != nil {
		return "", err
	}
	kernel, agent := files.kernel.Foreign, files.agent.Foreign
	// Workers share their snapshots, so they go by content.
	if e.fleet != nil {
		if kernel, err = e.store.Sum(files.kernel); err == nil {
			agent, err = e.store.Sum(files.agent)
		}
		if err != nil {
			return "", err
		}
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%s %s %s %s %s", kernel, agent, modelOf(&shape), cpu, machine.KernelArguments))
	return hex.EncodeToString(sum[:8]), nil
}

// CheckArguments refuses, ahead of time, what the start of a command would.
func CheckArguments(args []string) error { return checkList("argument", args) }
