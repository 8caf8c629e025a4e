package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// testPackage is a package that has test files behind a build tag.
type testPackage struct {
	dir    string // as "./jailer"
	tag    string
	tests  []string
	binary string
}

// findPackages lists those that match the patterns. Their binaries will be in binDir.
func findPackages(ctx context.Context, tag string, patterns []string, binDir string) ([]*testPackage, error) {
	tagged, err := testFiles(ctx, append([]string{"-tags", tag}, patterns...))
	if err != nil {
		return nil, err
	}
	// Without its tag a package may have no file at all, which -e allows.
	plain, err := testFiles(ctx, append([]string{"-e"}, patterns...))
	if err != nil {
		return nil, err
	}
	var found []*testPackage
	for dir, files := range tagged {
		if slices.Equal(files, plain[dir]) {
			continue
		}
		p := &testPackage{dir: dir, tag: tag, binary: filepath.Join(binDir, tag, dir, filepath.Base(dir)+".test")}
		if p.tests, err = testsIn(files); err != nil {
			return nil, err
		}
		found = append(found, p)
	}
	slices.SortFunc(found, func(a, b *testPackage) int { return strings.Compare(a.dir, b.dir) })
	return found, nil
}

// testFiles returns the paths of each package's test files, by its folder.
func testFiles(ctx context.Context, listArgs []string) (map[string][]string, error) {
	top, err := os.Getwd()
	if err != nil {
		return nil, err
	}
	list := exec.CommandContext(ctx, "go", append([]string{"list", "-find", "-json=Dir,TestGoFiles,XTestGoFiles"}, listArgs...)...)
	list.Stderr = os.Stderr
	out, err := list.Output()
	if err != nil {
		return nil, fmt.Errorf("list the packages: %w", err)
	}
	files := map[string][]string{}
	for packages := json.NewDecoder(bytes.NewReader(out)); packages.More(); {
		var p struct {
			Dir                       string
			TestGoFiles, XTestGoFiles []string
		}
		if err := packages.Decode(&p); err != nil {
			return nil, err
		}
		dir := "." + strings.TrimPrefix(p.Dir, top)
		for _, name := range slices.Concat(p.TestGoFiles, p.XTestGoFiles) {
			files[dir] = append(files[dir], filepath.Join(p.Dir, name))
		}
	}
	return files, nil
}

// testsIn reads the names from the source, since a TestMain may not run outside its host.
func testsIn(files []string) (tests []string, err error) {
	for _, path := range files {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		if err != nil {
			return nil, err
		}
		for _, declaration := range file.Decls {
			f, ok := declaration.(*ast.FuncDecl)
			if !ok || f.Recv != nil || f.Name.Name == "TestMain" {
				continue
			}
			if strings.HasPrefix(f.Name.Name, "Test") || strings.HasPrefix(f.Name.Name, "Example") {
				tests = append(tests, f.Name.Name)
			}
		}
	}
	return tests, nil
}

// matching returns the tests that start with prefix and that keep accepts.
func (p *testPackage) matching(prefix string, keep func(string) bool) []string {
	return slices.DeleteFunc(slices.Clone(p.tests), func(test string) bool {
		return !strings.HasPrefix(test, prefix) || !keep(test)
	})
}
