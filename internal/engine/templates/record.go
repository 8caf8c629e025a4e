package templates

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/remote"
)

const (
	recordVersion = 1

	// MaxTags and maxBuilds are for each template.
	MaxTags   = 1024
	maxBuilds = 2048
	// keptUntagged is how many finished builds with no tag stay, for their logs and to be tagged again.
	keptUntagged = 10
	// longestWait is how long a build may wait for its files.
	longestWait = 24 * time.Hour
)

// Status says how far a build has come. The names are E2B's.
type Status string

// A build goes through these in order, and ends in one of the last two.
const (
	Waiting  Status = "waiting"
	Building Status = "building"
	Ready    Status = "ready"
	Failed   Status = "error"
)

// Record is all that is stored of a template, but for its images, snapshots and logs.
type Record struct {
	Name    Name           `json:"-"`
	Version int            `json:"version"`
	Created time.Time      `json:"created"`
	Builds  []*Build       `json:"builds"` // oldest first
	Tags    map[string]Tag `json:"tags"`
	// Dropped lists builds whose image, snapshots and log may still have to be removed.
	Dropped []string `json:"dropped,omitempty"`

	shared *remote.Item // what it was read from, in a fleet
}

// Tag points at a build that is ready.
type Tag struct {
	Build    string    `json:"build"`
	Assigned time.Time `json:"assigned"`
}

// Build is one version of a template.
type Build struct {
	ID       string    `json:"id"`
	Status   Status    `json:"status"`
	Created  time.Time `json:"created"`
	Finished time.Time `json:"finished,omitzero"`
	// Wants lists the tags that it takes once it is ready.
	Wants []string `json:"wants"`
	// Worker is the one of a fleet that has run it.
	Worker string `json:"worker,omitempty"`
	// Failure and FailedStep say why it has failed.
	Failure    string `json:"failure,omitempty"`
	FailedStep string `json:"failed_step,omitempty"`
	Recipe
}

// Recipe is what a build's snapshot is made from, along with its image.
type Recipe struct {
	// Image is the name that its image had, for people to read.
	Image    string `json:"image,omitempty"`
	CPUs     int    `json:"cpus"`
	CPUModel string `json:"cpu_model,omitempty"`
	Memory   int64  `json:"memory"`
	Disk     int64  `json:"disk"`
	// Start and Ready are arguments, and may be empty.
	Start  []string   `json:"start,omitempty"`
	Ready  []string   `json:"ready,omitempty"`
	Policy api.Policy `json:"policy,omitzero"`
	Public bool       `json:"public,omitempty"`
}

// HasCommands reports whether it has anything to take a snapshot of, beyond a boot.
func (r *Recipe) HasCommands() bool { return len(r.Start)+len(r.Ready) > 0 }

// service returns nil if it has no commands.
func (r *Recipe) service() *engine.Service {
	if !r.HasCommands() {
		return nil
	}
	return &engine.Service{Start: protocol.Convert[protocol.Text](r.Start), Ready: protocol.Convert[protocol.Text](r.Ready)}
}

// newBuildID returns a random UUID, which E2B's SDKs require.
func newBuildID() string {
	var b [16]byte
	_, _ = rand.Read(b[:]) // it never fails
	b[6], b[8] = b[6]&0x0f|0x40, b[8]&0x3f|0x80
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}

// Build returns the build with that ID, or nil.
func (r *Record) Build(id string) *Build {
	if i := slices.IndexFunc(r.Builds, func(b *Build) bool { return b.ID == id }); i >= 0 {
		return r.Builds[i]
	}
	return nil
}

// Tagged returns the ready build that a tag, or its own ID, names.
func (r *Record) Tagged(tag string) (*Build, error) {
	tag = cmp.Or(tag, DefaultTag)
	if b := r.Build(cmp.Or(r.Tags[tag].Build, tag)); b != nil && b.Status == Ready {
		return b, nil
	}
	return nil, fmt.Errorf("tag %q of template %q %w", tag, r.Name.Name, api.ErrNotFound)
}

// TagsOf lists the tags that point at a build, in order.
func (r *Record) TagsOf(id string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r.Tags)), func(tag string) bool { return r.Tags[tag].Build != id })
}

func (r *Record) assign(b *Build, tags []string) error {
	for _, tag := range tags {
		r.Tags[tag] = Tag{Build: b.ID, Assigned: time.Now().UTC()}
	}
	if len(r.Tags) > MaxTags {
		return fmt.Errorf("template %q would be %w of %d tags; remove some", r.Name.Name, api.ErrLimit, MaxTags)
	}
	return nil
}

func (b *Build) fail(step, why string) {
	b.Status, b.FailedStep, b.Failure, b.Finished = Failed, step, why, time.Now().UTC()
}

func (b *Build) isFinished() bool { return b.Status == Ready || b.Status == Failed }

func (r *Record) tagged() map[string]bool {
	ids := map[string]bool{}
	for _, tag := range r.Tags {
		ids[tag.Build] = true
	}
	return ids
}

// Untagged returns the builds that have ended, and that no tag names.
func (r *Record) Untagged() []*Build {
	tagged := r.tagged()
	return slices.DeleteFunc(slices.Clone(r.Builds), func(b *Build) bool { return tagged[b.ID] || !b.isFinished() })
}

// trim drops the oldest of the builds that nothing points at.
func (r *Record) trim() {
	tagged, kept := r.tagged(), 0
	for i, b := range slices.Backward(r.Builds) {
		if tagged[b.ID] || !b.isFinished() {
			continue
		}
		kept++
		if kept > keptUntagged {
			r.Dropped = append(r.Dropped, b.ID)
			r.Builds = slices.Delete(r.Builds, i, i+1)
		}
	}
}

// Describe returns what users see of a build under one of its tags.
func (r *Record) Describe(b *Build, tag string) api.Template {
	t := api.Template{
		Name: r.Name.String(), Image: b.Image, CPUs: b.CPUs, CPUModel: b.CPUModel, Memory: b.Memory, Disk: b.Disk,
		Start: script(b.Start), Ready: script(b.Ready), Public: b.Public, Created: b.Finished,
	}
	if tag != DefaultTag {
		t.Name += ":" + tag
	}
	return t
}

// DescribeAll has an entry for each tag.
func (r *Record) DescribeAll() (all []api.Template) {
	for _, tag := range slices.Sorted(maps.Keys(r.Tags)) {
		if b, err := r.Tagged(tag); err == nil {
			all = append(all, r.Describe(b, tag))
		}
	}
	return all
}

// script returns the text that a shell's arguments have it run.
func script(args []string) string {
	if len(args) == 0 {
		return ""
	}
	return args[len(args)-1]
}
