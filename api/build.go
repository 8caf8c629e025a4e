package api

import (
	"cmp"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"
)

// Limits on a [Build].
const (
	MaxDockerfile = 1 << 20
	// MaxBuildText bounds the bytes of Args, of Labels, and of SecretFiles, each with their names.
	MaxBuildText  = 512 << 10
	MaxBuildNames = 32
)

// DefaultBuildDisk is the default of [Build.Disk].
const DefaultBuildDisk = 32 << 30

// Build describes an image to make from a Dockerfile.
type Build struct {
	// Names are what the image is stored as. It needs at least one.
	Names []string `json:"names"`
	// Context is the folder whose files COPY and ADD may read, less what its
	// .dockerignore lists. Without one they have no files.
	Context string `json:"-"`
	// File is the Dockerfile's path. The default is Dockerfile, or dockerfile, in Context.
	// With Dockerfile set, and for a daemon, it is only the name that errors give.
	File string `json:"file,omitempty"`
	// Dockerfile is the text to build, in place of a file's.
	Dockerfile []byte `json:"dockerfile"`
	// Target names the stage to build. The default is the last.
	Target string `json:"target,omitempty"`
	// Args holds the values of ARGs, and Labels is laid over the image's.
	Args   map[string]string `json:"args,omitempty"`
	Labels map[string]string `json:"labels,omitempty"`
	// SecretFiles holds what RUN --mount=type=secret shows, by ID. Unlike a secret of
	// Policy's, the command can read it.
	SecretFiles map[string][]byte `json:"secret_files,omitempty"`
	// NoCache runs every step again. Pull asks the registry for base images that the store has.
	NoCache bool `json:"no_cache,omitempty"`
	Pull    bool `json:"pull,omitempty"`

	// These are for each step's sandbox, as in [Spec]. Disk defaults to 32 GiB, and bounds
	// what one step can write.
	CPUs     int     `json:"cpus,omitempty"`
	CPUModel string  `json:"cpu_model,omitempty"`
	Memory   int64   `json:"memory,omitempty"`
	Disk     int64   `json:"disk,omitempty"`
	Limits   Limits  `json:"limits,omitzero"`
	Policy   *Policy `json:"-"`

	// Progress hears of each step, one call at a time. The build waits for it.
	Progress func(BuildProgress) `json:"-"`
	// Events is as in [Spec]. It is for the library alone, and a client refuses it.
	Events func(Event) `json:"-"`
}

// BuildProgressKind says what a [BuildProgress] reports.
type BuildProgressKind string

// The kinds of progress.
const (
	BuildPull    BuildProgressKind = "pull"    // Text names an image, and Image says how far its pull has come
	BuildStart   BuildProgressKind = "start"   // Text is the instruction
	BuildOutput  BuildProgressKind = "output"  // Output is more of what its command wrote
	BuildDone    BuildProgressKind = "done"    // it has succeeded
	BuildWarning BuildProgressKind = "warning" // Text is one line, such as what the policy denied
)

// BuildProgress is one report of a build. Its text is the Dockerfile's or a guest's, and may
// hold control characters.
type BuildProgress struct {
	Kind BuildProgressKind `json:"kind"`
	// Step counts the instructions that the target needs, from 1 to Steps. Both are 0 before the first.
	Step  int `json:"step,omitempty"`
	Steps int `json:"steps,omitempty"`
	// Stage is the stage's name, if it has one, and Line the instruction's first.
	Stage string `json:"stage,omitempty"`
	Line  int    `json:"line,omitempty"`
	Text  string `json:"text,omitempty"`
	// Output is valid only during the call.
	Output []byte        `json:"output,omitempty"`
	Image  ImageProgress `json:"image,omitzero"`
	// Cached is set if the step's files came from the cache, and Took if it ran in a sandbox.
	// An instruction such as ENV has neither.
	Cached bool          `json:"cached,omitempty"`
	Took   time.Duration `json:"took,omitempty"`
}

// BuildError says which line of a Dockerfile was refused, or failed. For a command that
// failed, Err holds an [*ExitError].
type BuildError struct {
	File string
	Line int
	Err  error
}

func (e *BuildError) Error() string { return fmt.Sprintf("%s:%d: %v", e.File, e.Line, e.Err) }

func (e *BuildError) Unwrap() error { return e.Err }

// Check returns why no engine would take b, or nil.
func (b *Build) Check() error {
	switch {
	case len(b.Names) == 0 || len(b.Names) > MaxBuildNames:
		return fmt.Errorf("%w build: give the image 1 to %d names", ErrInvalid, MaxBuildNames)
	case len(b.Dockerfile) > MaxDockerfile:
		return fmt.Errorf("%w build: the Dockerfile is over %d bytes", ErrInvalid, MaxDockerfile)
	case max(textSize(b.Args), textSize(b.Labels), textSize(b.SecretFiles), len(b.File)+len(b.Target)) > MaxBuildText:
		return fmt.Errorf("%w build: its arguments, labels and secret files may take %d bytes each", ErrInvalid, MaxBuildText)
	}
	for _, pairs := range []map[string]string{b.Args, b.Labels} {
		for name, value := range pairs {
			if name == "" || !utf8.ValidString(name+"="+value) || strings.Contains(name+value, "\x00") {
				return fmt.Errorf("%w argument or label %.100q: it needs a name, and must be UTF-8 with no NUL", ErrInvalid, name)
			}
		}
	}
	for _, secret := range cmp.Or(b.Policy, &Policy{}).Secrets {
		if _, given := b.Args[secret.Name]; given {
			return fmt.Errorf("%w argument %.100q: it is a secret, for which each step gets a placeholder; remove the argument", ErrInvalid, secret.Name)
		}
	}
	return nil
}

func textSize[T string | []byte](pairs map[string]T) (size int) {
	for name, value := range pairs {
		size += len(name) + len(value)
	}
	return size
}
