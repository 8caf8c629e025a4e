package dockerfile

import (
	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
)

// The planner has a Config of its own, so that it need not import the image store.

func planConfig(c image.Config, author string) plan.Config {
	return plan.Config{
		Env: c.Env, User: c.User, WorkingDir: c.WorkingDir, Entrypoint: c.Entrypoint, Cmd: c.Cmd,
		Labels: c.Labels, ExposedPorts: c.ExposedPorts, Volumes: c.Volumes, StopSignal: c.StopSignal, StopTimeout: c.StopTimeout,
		Shell: c.Shell, OnBuild: c.OnBuild, Healthcheck: (*plan.Healthcheck)(c.Healthcheck), Author: author,
	}
}

func imageConfig(c plan.Config) image.Config {
	return image.Config{
		Env: c.Env, User: c.User, WorkingDir: c.WorkingDir, Entrypoint: c.Entrypoint, Cmd: c.Cmd,
		Labels: c.Labels, ExposedPorts: c.ExposedPorts, Volumes: c.Volumes, StopSignal: c.StopSignal, StopTimeout: c.StopTimeout,
		Shell: c.Shell, OnBuild: c.OnBuild, Healthcheck: (*image.Healthcheck)(c.Healthcheck),
	}
}
