package files

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

var longAgo = time.Unix(1_000_000_000, 123_456_789)

// plant makes a tree whose times are all the same. An item is "folder/", "file=content",
// "link->target" or "name==other name".
func plant(t *testing.T, items ...string) string {
	t.Helper()
	root := t.TempDir()
	for _, item := range items {
		name := item[:strings.IndexAny(strings.Replace(item, "->", "=", 1)+"=", "=")]
		file, rest := filepath.Join(root, name), item[len(name):]
		require.NoError(t, os.MkdirAll(filepath.Dir(file), 0o755))
		switch {
		case rest == "":
			require.NoError(t, os.MkdirAll(file, 0o755))
		case strings.HasPrefix(rest, "->"):
			require.NoError(t, os.Symlink(rest[2:], file))
		case strings.HasPrefix(rest, "=="):
			require.NoError(t, os.Link(filepath.Join(root, rest[2:]), file))
		default:
			require.NoError(t, os.WriteFile(file, []byte(rest[1:]), 0o644))
		}
	}
	require.NoError(t, filepath.WalkDir(root, func(file string, _ fs.DirEntry, err error) error { return errors.Join(err, setTime(file, longAgo)) }))
	return root
}

// survey lists a tree in plant's terms, with only the folders that are empty.
func survey(t *testing.T, root string) (items []string) {
	t.Helper()
	require.NoError(t, filepath.WalkDir(root, func(file string, e fs.DirEntry, err error) error {
		if err != nil || file == root {
			return err
		}
		name := file[len(root)+1:]
		switch {
		case e.IsDir():
			if names, _ := list(file); len(names) == 0 {
				items = append(items, name+"/")
			}
		case e.Type() == fs.ModeSymlink:
			target, _ := os.Readlink(file)
			items = append(items, name+"->"+target)
		default:
			items = append(items, name+"="+contentOf(t, file))
		}
		return nil
	}))
	return items
}

func contentOf(t *testing.T, file string) string {
	content, err := os.ReadFile(file)
	require.NoError(t, err)
	return string(content)
}

// readTar lists an archive in plant's terms.
func readTar(t *testing.T, archive []byte) (items []string, headers map[string]*tar.Header) {
	t.Helper()
	headers = map[string]*tar.Header{}
	for in := tar.NewReader(bytes.NewReader(archive)); ; {
		h, err := in.Next()
		if errors.Is(err, io.EOF) {
			return items, headers
		}
		require.NoError(t, err)
		content, err := io.ReadAll(in)
		require.NoError(t, err)
		suffixes := map[byte]string{tar.TypeReg: "=" + string(content), tar.TypeSymlink: "->" + h.Linkname, tar.TypeLink: "==" + h.Linkname}
		items, headers[h.Name] = append(items, h.Name+suffixes[h.Typeflag]), h
	}
}

// me is an owner that needs no privilege.
func me() *Owner { return &Owner{os.Getuid(), os.Getgid()} }
