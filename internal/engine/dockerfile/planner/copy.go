package planner

import (
	"errors"
	"fmt"
	"net/url"
	"path"
	"regexp"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/patternmatcher"

	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
)

const modeClause = `[ugoa]*([-+=]([ugo]|[rwxXst]*))+`

var (
	modeForm     = regexp.MustCompile(`^(0*[0-7]{1,4}|` + modeClause + `(,` + modeClause + `)*)$`)
	checksumForm = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)
	webSource    = regexp.MustCompile(`^https?://`)
	gitSource    = regexp.MustCompile(`^((git|ssh)://|[\w-]+@[\w.-]+:|https?://[^?#]*\.git([?#]|$))`)
)

func (p *planner) copy(s *stage, c *instructions.CopyCommand) (_ []plan.Copy, err error) {
	common := plan.Copy{From: plan.Files{Context: true}, Chown: c.Chown, Chmod: c.Chmod, Exclude: c.ExcludePatterns, Parents: c.Parents}
	for _, source := range c.SourcePaths {
		if webSource.MatchString(source) || gitSource.MatchString(source) {
			return nil, errors.New("COPY takes no URL; use ADD")
		}
	}
	if c.From != "" {
		if common.From, err = p.source(s, c.From); err != nil {
			return nil, err
		}
	}
	return s.copies(common, c.SourcesAndDest)
}

func (s *stage) add(c *instructions.AddCommand) ([]plan.Copy, error) {
	for _, source := range c.SourcePaths {
		if gitSource.MatchString(source) {
			return nil, unsupported("ADD of a Git repository", "use RUN git clone")
		}
	}
	switch {
	case c.Checksum == "":
	case len(c.SourcePaths) != 1 || !webSource.MatchString(c.SourcePaths[0]):
		return nil, errors.New("--checksum needs one source, which is a URL")
	case !checksumForm.MatchString(c.Checksum):
		return nil, errors.New(`--checksum is "sha256:" and 64 lower-case hex digits`)
	}
	copies, err := s.copies(plan.Copy{From: plan.Files{Context: true}, Chown: c.Chown, Chmod: c.Chmod, Exclude: c.ExcludePatterns}, c.SourcesAndDest)
	for i := range copies {
		one := &copies[i]
		one.Checksum = c.Checksum
		// By default only the context's archives are unpacked.
		one.Unpack = one.From.Context
		if c.Unpack != nil && (one.From.Context || one.URL != "") {
			one.Unpack = *c.Unpack
		}
	}
	return copies, err
}

// copies makes one copy of each run of paths, of each URL and of each here-document.
func (s *stage) copies(common plan.Copy, c instructions.SourcesAndDest) (copies []plan.Copy, _ error) {
	if common.Chmod != "" && !modeForm.MatchString(common.Chmod) {
		return nil, fmt.Errorf("--chmod %.100q: use an octal mode up to 7777, or one such as u+x,go=rX", common.Chmod)
	}
	if _, err := patternmatcher.New(common.Exclude); err != nil {
		return nil, fmt.Errorf("--exclude: %w", err)
	}
	common.Dest = s.destination(c.DestPath)
	file := plan.Copy{Dest: common.Dest, Chown: common.Chown, Chmod: common.Chmod}

	for _, source := range c.SourcePaths {
		if webSource.MatchString(source) {
			address, err := url.Parse(source)
			if err != nil || address.Host == "" {
				return nil, errors.New("the URL is malformed")
			}
			download := file
			download.URL, download.Name = source, fileName(address.Path)
			copies = append(copies, download)
			continue
		}
		if len(copies) == 0 || copies[len(copies)-1].URL != "" {
			copies = append(copies, common)
		}
		last := &copies[len(copies)-1]
		last.Paths = append(last.Paths, source)
	}
	for _, document := range c.SourceContents {
		file.Name, file.Content = fileName(document.Path), document.Data
		copies = append(copies, file)
	}
	return copies, nil
}

func fileName(name string) string {
	if name = path.Base(path.Join("/", name)); name == "/" {
		return "__unnamed__"
	}
	return name
}

func (s *stage) destination(name string) string {
	dest := s.absolute(name)
	if dest != "/" && (name == "" || name == "." || strings.HasSuffix(name, "/") || strings.HasSuffix(name, "/.")) {
		return dest + "/"
	}
	return dest
}
