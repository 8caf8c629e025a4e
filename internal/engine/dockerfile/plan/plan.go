// Package plan is what a Dockerfile comes to once it has been parsed and its variables
// expanded, and the messages that carry that from the planner's process.
package plan

import "time"

// Limits on a plan.
const (
	// MaxSteps bounds the instructions that a target needs.
	MaxSteps = 4096
	// MaxBytes bounds a plan as JSON.
	MaxBytes = 32 << 20
	// MaxMemory and MaxSeconds, of processor time, bound the planner's process.
	MaxMemory  = 512 << 20
	MaxSeconds = 60
)

// Request is all that the planner is told.
type Request struct {
	Dockerfile   []byte
	Target       string
	Args, Labels map[string]string
	// Secrets lists the IDs of the secret files. Their content stays with the engine.
	Secrets []string
}

// Host is what a planner may ask of its caller.
type Host interface {
	// Begin says which line is being worked on.
	Begin(line int)
	// Config describes an image, which may have to be pulled.
	Config(image string) (Config, error)
}

// Message is one line of JSON from the planner. It has one field. Image is answered with a Config.
type Message struct {
	Line    int    `json:",omitempty"`
	Image   string `json:",omitempty"`
	Refusal *Error `json:",omitempty"`
	Plan    *Plan  `json:",omitempty"`
}

// Error is a fault of the Dockerfile's. Line is 0 if no one line is to blame.
type Error struct {
	Line    int
	Message string
	// Unsupported is set if Docker would have taken it.
	Unsupported bool
}

func (e *Error) Error() string { return e.Message }

// Config is what an image says about running it. The JSON names are OCI's and Docker's.
type Config struct {
	Env          []string            `json:",omitempty"`
	User         string              `json:",omitempty"`
	WorkingDir   string              `json:",omitempty"`
	Entrypoint   []string            `json:",omitempty"`
	Cmd          []string            `json:",omitempty"`
	Labels       map[string]string   `json:",omitempty"`
	ExposedPorts map[string]struct{} `json:",omitempty"`
	Volumes      map[string]struct{} `json:",omitempty"`
	StopSignal   string              `json:",omitempty"`
	StopTimeout  *int                `json:",omitempty"`
	Shell        []string            `json:",omitempty"`
	OnBuild      []string            `json:",omitempty"`
	Healthcheck  *Healthcheck        `json:",omitempty"`
	Author       string              `json:",omitempty"`
}

// Healthcheck is a HEALTHCHECK.
type Healthcheck struct {
	Test          []string      `json:",omitempty"`
	Interval      time.Duration `json:",omitempty"`
	Timeout       time.Duration `json:",omitempty"`
	StartPeriod   time.Duration `json:",omitempty"`
	StartInterval time.Duration `json:",omitempty"`
	Retries       int           `json:",omitempty"`
}

// Plan makes one image.
type Plan struct {
	// Stages has only what the target needs, each after those that it reads. The last is the target.
	Stages []Stage
	Config Config
	// Unused lists the arguments that no ARG took.
	Unused []string
}

// Files says where some files are. The zero value is none.
type Files struct {
	Context bool   `json:",omitempty"`
	Image   string `json:",omitempty"`
	// Stage counts from 1 in [Plan.Stages].
	Stage int `json:",omitempty"`
}

// Stage is a FROM, which is its first step, and what follows that.
type Stage struct {
	Name  string
	Base  Files
	Steps []Step
}

// Step is one instruction. One that only changes the config has nothing but its line and text.
type Step struct {
	Line int
	// Text is as it was written, so that it holds no argument's value.
	Text    string
	Run     *Run     `json:",omitempty"`
	Copies  []Copy   `json:",omitempty"`
	MakeDir *MakeDir `json:",omitempty"`
}

// Run is a command, with all of its environment.
type Run struct {
	Args, Env []string
	// Proxies is more of the environment, which does not count for the cache.
	Proxies   []string
	User, Dir string
	// Script is a program to run in place of Args.
	Script    string
	NoNetwork bool
	Mounts    []Mount
}

// The types of a mount.
const (
	Bind   = "bind"
	Cache  = "cache"
	Tmpfs  = "tmpfs"
	Secret = "secret"
)

// Mount is a RUN's --mount.
type Mount struct {
	Type string
	// Target is absolute. It is empty for a secret that is only the variable Env.
	Target, Env string
	From        Files
	Path        string
	ID, Sharing string
	ReadOnly    bool
	UID, GID    uint32
	Mode        *uint32
	Size        int64
}

// Copy takes Paths from From, or else makes the file Name of Content or of what URL gives.
type Copy struct {
	From  Files
	Paths []string

	Name, Content string
	URL, Checksum string

	// Dest is absolute, and ends in a slash if it must be a folder.
	Dest            string
	Chown, Chmod    string
	Exclude         []string
	Parents, Unpack bool
}

// MakeDir is a WORKDIR's folder.
type MakeDir struct{ Path, User string }
