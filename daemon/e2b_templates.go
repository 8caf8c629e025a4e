package daemon

import (
	"cmp"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
	"github.com/bulkhead-vm/bulkhead/internal/engine/templates"
)

// To E2B's SDKs a template's ID is its name.
func e2bTemplateRoutes() []*route {
	const ok, created, accepted, done = http.StatusOK, http.StatusCreated, http.StatusAccepted, http.StatusNoContent
	const template, build = "/templates/{name}", "/templates/{name}/builds/{buildID}"
	alias := handle("GET /templates/aliases/{name}", "Say whether a name can be created from", ok, (*Server).e2bAlias)
	alias.pattern = "GET /templates/{kind}/{name}"
	return []*route{
		handle("POST /v3/templates", "Ask for a build of a template", accepted, (*Server).e2bRequestBuild),
		handle("GET "+template+"/files/{hash}", "Get a link for uploading a build's files", created, (*Server).e2bUploadLink),
		handle("POST /v2"+build, "Start a build", accepted, (*Server).e2bStartBuild),
		handle("GET "+build+"/status", "Get a build's status, and a part of its log", ok, (*Server).e2bBuildStatus).query("logsOffset", "limit", "level"),
		handle("GET "+build+"/logs", "Get a part of a build's log", ok, (*Server).e2bBuildLogs).query("cursor", "limit", "direction", "level", "source"),
		handle("GET /v2/templates", "List templates, newest first", ok, (*Server).e2bTemplatePage).query("teamID", "limit", "nextToken"),
		handle("GET /templates", "List templates, for E2B's command", ok, (*Server).e2bTemplates).query("teamID"),
		handle("GET /v2"+template, "Describe a template", ok, (*Server).e2bTemplateDetail),
		handle("GET "+template, "Describe a template and its builds", ok, (*Server).e2bTemplateWithBuilds).query("limit", "nextToken"),
		handle("GET "+template+"/builds", "List a template's builds, newest first", ok, (*Server).e2bBuilds).query("limit", "nextToken", "statuses", "tags"),
		handle("PATCH /v2"+template, "Keep a template private", ok, (*Server).e2bPublish),
		handle("DELETE "+template, "Remove a snapshot or a template", done, (*Server).e2bRemoveTemplate),
		handle("POST /templates/tags", "Point tags at a build", created, (*Server).e2bAssignTags),
		handle("DELETE /templates/tags", "Remove tags", done, (*Server).e2bRemoveTags),
		handle("GET "+template+"/tags", "List a template's tags", ok, (*Server).e2bTags),
		alias,
	}
}

type e2bTemplateBase struct {
	ID      string    `json:"templateID"`
	Names   []string  `json:"names"`
	Public  bool      `json:"public"`
	Created time.Time `json:"createdAt"`
	Updated time.Time `json:"updatedAt"`
	// The SDKs require these three, which are not recorded.
	CreatedBy   *string    `json:"createdBy"`
	LastSpawned *time.Time `json:"lastSpawnedAt"`
	Spawns      int        `json:"spawnCount"`

	BuildCount int              `json:"buildCount"`
	Status     templates.Status `json:"buildStatus"`
}

type e2bSize struct {
	BuildID  string `json:"buildID"`
	CPUs     int    `json:"cpuCount"`
	MemoryMB int64  `json:"memoryMB"`
	DiskMB   int64  `json:"diskSizeMB"`
	Version  string `json:"envdVersion"`
}

type e2bTemplate struct {
	e2bTemplateBase
	e2bSize
	Aliases []string `json:"aliases"`
}

type e2bTemplateDetail struct {
	e2bTemplateBase
	IsDefault bool      `json:"isDefault"`
	Default   *e2bBuild `json:"defaultBuild,omitempty"`
}

type e2bTemplateWithBuilds struct {
	e2bTemplate
	Builds []e2bBuild `json:"builds"`
}

type e2bBuild struct {
	e2bSize
	Status   templates.Status `json:"status"`
	Created  time.Time        `json:"createdAt"`
	Updated  time.Time        `json:"updatedAt"`
	Finished time.Time        `json:"finishedAt,omitzero"`
	Tags     []string         `json:"tags"`
}

func describeBuild(r *templates.Record, b *templates.Build) e2bBuild {
	return e2bBuild{
		e2bSize: e2bSize{b.ID, b.CPUs, b.Memory >> 20, b.Disk >> 20, envd.Version},
		Status:  b.Status, Created: b.Created, Updated: cmp.Or(b.Finished, b.Created), Finished: b.Finished,
		Tags: append([]string{}, r.TagsOf(b.ID)...),
	}
}

// describeTemplate goes by the default build, or with none by the latest.
func (c caller) describeTemplate(r *templates.Record) e2bTemplate {
	latest := r.Builds[len(r.Builds)-1]
	b, _ := r.Tagged(templates.DefaultTag)
	b = cmp.Or(b, latest)
	names := []string{c.shown(r.Name.String())}
	return e2bTemplate{e2bTemplateBase{
		ID: names[0], Names: names, Public: b.Public, Created: r.Created, Updated: cmp.Or(latest.Finished, latest.Created),
		BuildCount: len(r.Builds), Status: b.Status,
	}, describeBuild(r, b).e2bSize, names}
}

// ownTemplate is the way from a request's path to one of the caller's own templates.
func (s *Server) ownTemplate(c *call) (*templates.Record, error) {
	text := c.r.PathValue("name")
	name, _, err := templates.Parse(c.Name, text)
	if err != nil {
		return nil, missing("template", text)
	}
	return s.catalog.Read(name)
}

// visibleTemplate finds the operator's public ones too.
func (s *Server) visibleTemplate(c *call) (*templates.Record, error) {
	r, err := s.ownTemplate(c)
	if !errors.Is(err, api.ErrNotFound) {
		return r, err
	}
	if name, _, invalid := templates.Parse("", c.r.PathValue("name")); invalid == nil && name.Owner == "" {
		if r, _ := s.catalog.Read(name); r != nil && hidePrivate(r) {
			return r, nil
		}
	}
	return nil, err
}

func (s *Server) e2bTemplates(c *call, _ *none) ([]e2bTemplate, error) {
	return convert(s.templatesOf(c.caller, false), c.describeTemplate), nil
}

func (s *Server) e2bTemplatePage(c *call, _ *none) ([]e2bTemplate, error) {
	found, err := page(c, s.templatesOf(c.caller, false), func(r *templates.Record) position {
		return position{r.Created.UnixNano(), r.Name.String()}
	})
	return convert(found, c.describeTemplate), err
}

func (s *Server) e2bTemplateDetail(c *call, _ *none) (out e2bTemplateDetail, err error) {
	r, err := s.visibleTemplate(c)
	if err != nil {
		return out, err
	}
	out.e2bTemplateBase, out.IsDefault = c.describeTemplate(r).e2bTemplateBase, !c.owns(r.Name.Owner)
	if b, err := r.Tagged(templates.DefaultTag); err == nil {
		out.Default = new(describeBuild(r, b))
	}
	return out, nil
}

func (s *Server) e2bTemplateWithBuilds(c *call, _ *none) (out e2bTemplateWithBuilds, err error) {
	r, err := s.visibleTemplate(c)
	if err != nil {
		return out, err
	}
	out.e2bTemplate = c.describeTemplate(r)
	out.Builds, err = pageOfBuilds(c, r)
	return out, err
}

func (s *Server) e2bBuilds(c *call, _ *none) ([]e2bBuild, error) {
	r, err := s.visibleTemplate(c)
	if err != nil {
		return nil, err
	}
	return pageOfBuilds(c, r)
}

func pageOfBuilds(c *call, r *templates.Record) ([]e2bBuild, error) {
	allows := func(filter string, values ...string) bool {
		wanted := strings.Split(strings.ToLower(strings.Join(c.r.URL.Query()[filter], ",")), ",")
		return wanted[0] == "" || slices.ContainsFunc(values, func(value string) bool { return slices.Contains(wanted, value) })
	}
	builds := slices.DeleteFunc(convert(r.Builds, func(b *templates.Build) e2bBuild { return describeBuild(r, b) }), func(b e2bBuild) bool {
		return !allows("statuses", string(b.Status)) || !allows("tags", b.Tags...)
	})
	return page(c, builds, func(b e2bBuild) position { return position{b.Created.UnixNano(), b.BuildID} })
}

type e2bPublishing struct {
	Public bool `json:"public,omitempty"`
}

type e2bNames struct {
	Names []string `json:"names"`
}

func (s *Server) e2bPublish(c *call, in *e2bPublishing) (e2bNames, error) {
	r, err := s.ownTemplate(c)
	if err != nil {
		return e2bNames{}, err
	}
	described := c.describeTemplate(r)
	if in.Public != described.Public {
		return e2bNames{}, refuse(http.StatusForbidden, `only the operator shares a template, with "bulkhead template create --public"`)
	}
	return e2bNames{described.Names}, nil
}

// e2bRemoveTemplate takes the names in the order that a create does.
func (s *Server) e2bRemoveTemplate(c *call, _ *none) (none, error) {
	if _, err := s.removeSnapshot(c, nil); err == nil || s.describeError(err).Status != http.StatusNotFound && !errors.Is(err, api.ErrInvalid) {
		return none{}, err
	}
	return s.removeTemplate(c, nil)
}

type e2bAlias struct {
	ID     string `json:"templateID"`
	Public bool   `json:"public"`
}

// e2bAlias leaves out a template whose builds have all failed, so that its user builds it again.
func (s *Server) e2bAlias(c *call, _ *none) (e2bAlias, error) {
	if c.r.PathValue("kind") != "aliases" {
		return e2bAlias{}, unsupported(c)
	}
	text := c.r.PathValue("name")
	if r, _ := s.ownTemplate(c); r != nil && len(r.Tags) > 0 && !strings.Contains(text, ":") {
		return e2bAlias{ID: c.shown(r.Name.String())}, nil
	}
	var o order
	found, err := s.useTemplate(c.caller, &o, text)
	if !found && err == nil {
		err = missing("template", text)
	}
	name, _, _ := strings.Cut(text, ":")
	return e2bAlias{name, o.shared}, err
}

type e2bTagging struct {
	Target string   `json:"target"`
	Tags   []string `json:"tags"`
}

type e2bTagged struct {
	BuildID string   `json:"buildID"`
	Tags    []string `json:"tags"`
}

// parseTags takes at least least of them.
func parseTags(texts []string, least int) (tags []string, err error) {
	if len(texts) < least || len(texts) > templates.MaxTags {
		return nil, invalid("give %d to %d tags", least, templates.MaxTags)
	}
	for _, text := range texts {
		tag, err := templates.ParseTag(text)
		if err != nil {
			return nil, err
		}
		tags = append(tags, tag)
	}
	slices.Sort(tags)
	return slices.Compact(tags), nil
}

func (s *Server) e2bAssignTags(c *call, in *e2bTagging) (out e2bTagged, err error) {
	name, from, err := templates.Parse(c.Name, in.Target)
	if err != nil {
		return out, err
	}
	if out.Tags, err = parseTags(in.Tags, 1); err != nil {
		return out, err
	}
	defer s.countStored()
	b, err := s.catalog.Assign(name, from, out.Tags)
	if err == nil {
		out.BuildID = b.ID
	}
	return out, err
}

type e2bUntagging struct {
	Name string   `json:"name"`
	Tags []string `json:"tags"`
}

func (s *Server) e2bRemoveTags(c *call, in *e2bUntagging) (none, error) {
	name, _, badName := templates.Parse(c.Name, in.Name)
	tags, badTags := parseTags(in.Tags, 1)
	if err := cmp.Or(badName, badTags); err != nil {
		return none{}, err
	}
	defer s.countStored()
	return none{}, s.catalog.Untag(name, tags)
}

type e2bTag struct {
	Tag     string    `json:"tag"`
	BuildID string    `json:"buildID"`
	Created time.Time `json:"createdAt"`
}

func (s *Server) e2bTags(c *call, _ *none) ([]e2bTag, error) {
	r, err := s.visibleTemplate(c)
	if err != nil {
		return nil, err
	}
	return convert(slices.Sorted(maps.Keys(r.Tags)), func(tag string) e2bTag {
		return e2bTag{tag, r.Tags[tag].Build, r.Tags[tag].Assigned}
	}), nil
}
