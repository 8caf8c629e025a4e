package emulate

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// debianSuites says where each kernel that has a name is Debian's usual one.
var debianSuites = map[string]string{"6.1": "bookworm", "6.12": "trixie", "backports": "stable-backports"}

const debianKeyring = "/usr/share/keyrings/debian-archive-keyring.gpg"

// metapackages each depend on a current kernel. The first that apt knows is
// 6.7 or newer wherever the distribution has such a kernel.
var metapackages = []string{
	"linux-image-6.12-amd64",        // Debian 12
	"linux-image-amd64",             // later Debian
	"linux-image-generic-hwe-22.04", // Ubuntu 22.04
	"linux-image-generic",           // later Ubuntu
}

var (
	imageDependency = regexp.MustCompile(`(?m)^ *Depends: (linux-image-\d\S+)$`)
	partDependency  = regexp.MustCompile(`(?m)^ *Depends: (linux-(?:modules|binary|base)-\d\S+)$`)
)

// choosePackages names the packages that make up one kernel. depends gives what
// "apt-cache depends" prints, or nothing for an unknown package.
func choosePackages(metapackages []string, depends func(string) string) ([]string, error) {
	for _, meta := range metapackages {
		image := imageDependency.FindStringSubmatch(depends(meta))
		if image == nil {
			continue
		}
		names := []string{image[1]}
		for _, part := range partDependency.FindAllStringSubmatch(depends(image[1]), -1) {
			names = append(names, part[1])
		}
		return names, nil
	}
	return nil, errors.New(`apt knows no Debian or Ubuntu kernel package; run "sudo apt-get update"`)
}

// download unpacks the kernel's packages into stage/tree.
func download(ctx context.Context, stage, linux string, progress io.Writer) error {
	if _, err := command(ctx, "apt-cache"); err != nil {
		return errors.New("it comes from apt, so this machine must run Debian or Ubuntu")
	}
	var options []string
	candidates := metapackages
	if linux != "" {
		var err error
		if options, err = listSuite(ctx, stage, debianSuites[linux]); err != nil {
			return err
		}
		candidates = []string{"linux-image-amd64"}
	}
	names, err := choosePackages(candidates, func(name string) string {
		out, _ := run(ctx, stage, "apt-cache", slices.Concat(options, []string{"depends", name})...)
		return string(out)
	})
	if err != nil {
		return err
	}
	fmt.Fprintf(progress, "bulkhead-emulate: downloading %s into %s, once; nothing is installed\n",
		strings.Join(names, " and "), filepath.Dir(stage))
	if _, err := run(ctx, stage, "apt-get", slices.Concat(options, []string{"-qq", "-o", "Acquire::Retries=3", "download"}, names)...); err != nil {
		return fmt.Errorf("%w\nif the package lists are old, run \"sudo apt-get update\"", err)
	}
	debs, err := fs.Glob(os.DirFS(stage), "*.deb")
	if err != nil {
		return err
	}
	for _, deb := range debs {
		if _, err := run(ctx, stage, "dpkg-deb", "-x", deb, "tree"); err != nil {
			return err
		}
	}
	return nil
}

// listSuite fetches the lists of one of Debian's suites into stage, and returns the
// options that make apt use those alone. This machine's own settings stay as they are.
func listSuite(ctx context.Context, stage, suite string) (options []string, err error) {
	mirror := os.Getenv("DEBIAN_MIRROR")
	if mirror == "" {
		configured, _ := run(ctx, stage, "apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian")
		mirror, _, _ = strings.Cut(string(configured), "\n")
	}
	if _, err := os.Stat(debianKeyring); err != nil || len(strings.Fields(mirror)) != 1 {
		return nil, errors.New("--linux needs the package debian-archive-keyring, and a Debian mirror in apt's sources or in DEBIAN_MIRROR")
	}
	sources, lists := filepath.Join(stage, "sources.list"), filepath.Join(stage, "lists")
	source := fmt.Sprintf("deb [arch=amd64 signed-by=%s] %s %s main\n", debianKeyring, strings.TrimSpace(mirror), suite)
	if err := errors.Join(os.MkdirAll(filepath.Join(lists, "partial"), 0o755), os.WriteFile(sources, []byte(source), 0o644)); err != nil {
		return nil, err
	}
	for _, option := range []string{
		"Dir::Etc::SourceList=" + sources, "Dir::Etc::SourceParts=" + os.DevNull, "Dir::State::Lists=" + lists,
		"Dir::State::Status=" + os.DevNull, "Dir::Cache=" + stage, "Acquire::Languages=none", "Acquire::Retries=3",
	} {
		options = append(options, "-o", option)
	}
	_, err = run(ctx, stage, "apt-get", slices.Concat(options, []string{"-qq", "--error-on=any", "update"})...)
	return options, err
}
