package trust

import (
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// A root can have a million files, and a boot waits for the search. So it goes breadth first,
// lists at most maxFolders, and gives each folder a reach: how many levels below it are listed.
const (
	maxFolders = 4096

	topReach     = 9
	projectReach = 2 // in a Git work tree
	libraryReach = 1 // in a folder of libraries or their data
	hintedReach  = 3 // at least, below a name that hints at a runtime
)

// barren are the names of folders that are large, and hold no runtime.
var barren = []string{
	".git", "node_modules", "__pycache__", "bin", "sbin", "include", "doc", "man", "locale", "zoneinfo", "test", "tests", "testdata",
	"legal", "pkg", "pkgs", "go-build", "_cacache", ".m2", ".cargo", ".rustup", "caches",
}

var barrenPaths = []string{
	"/proc", "/sys", "/dev", "/etc", "/boot", "/nix", "/usr/local/go", "/usr/share/java", "/var/cache", "/var/log",
	"/var/lib/dpkg", "/var/lib/docker", "/var/lib/containerd", "/var/lib/containers",
}

var hints = []string{"jvm", "jdk", "jre", "jbr", "env", "conda"}

type searched struct {
	path  string
	reach int
}

// search returns the stores of the Python environments and Java runtimes in the root. It lists
// at most limit folders.
func (r root) search(limit int) (stores []string) {
	queue := []searched{{"", topReach}}
	for i := 0; i < len(queue); i++ {
		folder := queue[i]
		children := r.list(folder.path+"/", func(kind byte, name []byte) bool { return kind == unix.DT_DIR || string(name) == ".git" })
		if folder.path != "" && slices.ContainsFunc(children, func(e entry) bool { return e.name == ".git" }) && !isHome(folder.path) {
			folder.reach = min(folder.reach, projectReach)
		}
		for _, child := range children {
			name := folder.path + "/" + child.name
			if candidates := storesUnder(name); candidates != nil {
				stores = append(stores, slices.DeleteFunc(candidates, func(store string) bool { return !r.exists(store) })...)
			} else if reach := folder.reachOf(child.name); reach >= 0 && len(queue) < limit {
				queue = append(queue, searched{name, reach})
			}
		}
	}
	return stores
}

// isHome tells a folder that may be a work tree only for its dot files.
func isHome(folder string) bool { return folder == "/root" || path.Dir(folder) == "/home" }

func isLibraries(name string) bool { return name == "lib" || name == "lib64" }

// storesUnder returns where a folder would have stores, if it is one that need not be listed.
func storesUnder(folder string) (stores []string) {
	parent, name := path.Split(folder)
	if !isLibraries(path.Base(parent)) {
		return nil
	}
	if name == javaFolder {
		return []string{folder + "/" + javaFile}
	}
	if !strings.HasPrefix(name, "python") && !strings.HasPrefix(name, "pypy") {
		return nil
	}
	for _, packages := range []string{"/site-packages/", "/dist-packages/"} {
		for _, vendor := range []string{"", "pip/_vendor/"} {
			stores = append(stores, folder+packages+vendor+certifiFolder+"/"+certifiFile)
		}
	}
	return stores
}

// reachOf returns the reach of a child, which is negative if that is not to be listed.
func (s searched) reachOf(child string) int {
	// These two hold users' own data under the same names.
	isData := s.path == "/var" || path.Base(s.path) == ".local"
	switch {
	case slices.Contains(barren, child) || slices.Contains(barrenPaths, s.path+"/"+child):
		return -1
	case containsAny(child, hints) || child == "java" && !strings.Contains(s.path, "/src/"):
		return max(s.reach-1, hintedReach)
	case (isLibraries(child) || child == "share") && !isData:
		return libraryReach
	}
	return s.reach - 1
}
