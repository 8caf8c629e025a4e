package keys

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

const (
	maxGrants = 256
	maxImages = 10_000
)

func checkGrants(grants []string) error {
	for _, grant := range grants {
		if grant == "" || len(grant) > 512 || strings.ContainsAny(strings.TrimSuffix(grant, "*"), "* \t\r\n") {
			return fmt.Errorf("images %.200q: use a name, or the start of one and then *", grant)
		}
	}
	if len(grants) > maxGrants {
		return fmt.Errorf("a key has at most %d grants of images", maxGrants)
	}
	return nil
}

// Grants reports whether the key may use an image though it is private. A grant with no
// tag covers every tag and digest.
func (k *Key) Grants(image string) bool { return covers(k.Images, image) }

// GrantsPush reports whether the key may push to a name.
func (k *Key) GrantsPush(image string) bool { return covers(k.Pushes, image) }

func covers(grants []string, image string) bool {
	return slices.ContainsFunc(grants, func(grant string) bool {
		start, open := strings.CutSuffix(grant, "*")
		rest, ok := strings.CutPrefix(image, start)
		return ok && (open || rest == "" || strings.ContainsAny(rest[:1], ":@") && !strings.Contains(rest, "/"))
	})
}

// heldImages lasts as long as its key, since a new key of that name may have other grants.
type heldImages struct {
	Version int               `json:"version"`
	Digests map[string]string `json:"digests"`
}

func (d Dir) imagesPath(name string) string { return filepath.Join(d.Path, name+".images") }

// Images returns the digests of the images that a key has used, by name.
func (d Dir) Images(name string) (map[string]string, error) {
	defer d.user.Act()()
	data, err := os.ReadFile(d.imagesPath(name))
	if errors.Is(err, fs.ErrNotExist) {
		return map[string]string{}, nil
	} else if err != nil {
		return nil, err
	}
	var held heldImages
	if json.Unmarshal(data, &held) != nil || held.Version != version || held.Digests == nil {
		return nil, fmt.Errorf("%s is damaged, or from a later release; remove it", d.imagesPath(name))
	}
	return held.Digests, nil
}

// AddImage records that a key has an image. Call it for one key at a time.
func (d Dir) AddImage(name, image, digest string) error {
	digests, err := d.Images(name)
	if err != nil {
		return err
	}
	if err := Hold(digests, image, digest); err != nil {
		return err
	}
	return d.write(d.imagesPath(name), heldImages{version, digests}, wholefile.Replace)
}

// Hold adds an image to a key's, within their limit.
func Hold(digests map[string]string, image, digest string) error {
	digests[image] = digest
	if len(digests) > maxImages {
		return fmt.Errorf("a key has at most %d images", maxImages)
	}
	return nil
}
