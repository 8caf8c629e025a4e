package trust

import (
	"fmt"
	"os"
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	certifiIn = "/lib/python3.12/site-packages/certifi/cacert.pem"
	cacertsIn = "/lib/security/cacerts"
)

// addStore makes a store of the kind that its name says.
func (r *testRoot) addStore(store string) {
	content := r.public
	if path.Base(store) == javaFile {
		content = testdata(r.t, "cacerts.jks")
	}
	r.write(files{store: content})
}

func TestRuntimesAreFoundWhereToolsPutThem(t *testing.T) {
	r := newRoot(t, files{
		"/usr/bin/": "", "/opt/conda/conda-meta/": "", "/opt/conda/envs/work/conda-meta/": "", "/root/.git/": "",
		"/root/.pyenv/.git/": "", "/root/.pyenv/versions/3.12.1/bin/": "", "/root/.asdf/.git/": "",
		"/usr/src/app/.git/index": "main.py\x00", "/usr/src/app/backend/.venv/pyvenv.cfg": "",
		"/home/ada/.cache/pypoetry/virtualenvs/app-py3.12/pyvenv.cfg": "", "/home/ada/.local/share/uv/tools/black/pyvenv.cfg": "",
	})
	stores := []string{
		"/usr/lib/python3/dist-packages/certifi/cacert.pem",
		"/usr/lib64/python3.9/site-packages/certifi/cacert.pem",
		"/usr/local" + certifiIn,
		"/usr/local/lib/python3.12/site-packages/pip/_vendor/certifi/cacert.pem",
		"/opt/conda" + certifiIn,
		"/opt/conda/envs/work" + certifiIn,
		"/root/.local" + certifiIn,
		"/root/.pyenv/versions/3.12.1" + certifiIn,
		"/usr/src/app/backend/.venv" + certifiIn,
		"/home/ada/.cache/pypoetry/virtualenvs/app-py3.12" + certifiIn,
		"/home/ada/.local/share/uv/tools/black" + certifiIn,

		"/opt/java/openjdk" + cacertsIn,
		"/usr/lib/jvm/temurin-21" + cacertsIn,
		"/usr/lib/jvm/zulu8/jre" + cacertsIn,
		"/usr/local/openjdk-11" + cacertsIn,
		"/usr/share/elasticsearch/jdk" + cacertsIn,
		"/opt/conda/envs/work/lib/jvm" + cacertsIn,
		"/home/ada/.sdkman/candidates/java/21-tem" + cacertsIn,
		"/home/ada/.local/share/mise/installs/java/21" + cacertsIn,
		"/root/.asdf/installs/java/temurin-21" + cacertsIn,
		"/root/.gradle/jdks/adoptium-21/jdk-21" + cacertsIn,
	}
	for _, store := range stores {
		r.addStore(store)
	}
	r.install()
	holders := r.holders(r.ca)
	for _, store := range stores {
		assert.Contains(t, holders, store)
	}
}

func TestTheUsersWorkAndCachesAreLeftAlone(t *testing.T) {
	r := newRoot(t, files{
		"/work/.git/index": strings.Repeat("x", 32<<10-9) + "venv" + certifiIn + "\x00jre" + cacertsIn + "\x00", "/work/venv/pyvenv.cfg": "",
		"/linked/.git": "gitdir: ../work/.git\n", "/cloning/.git/index.lock": "",
		"/srv/chroot/usr/bin/": "", "/srv/links/pyvenv.cfg": "", "/srv/links" + certifiIn: "-> /root/.cache/uv/archive-v0/x/certifi/cacert.pem",
	})
	stores := []string{
		"/work/venv" + certifiIn,
		"/work/jre" + cacertsIn,
		"/linked/jre" + cacertsIn,
		"/cloning/jre" + cacertsIn,
		"/srv/layer/python" + certifiIn,
		"/srv/app/vendor/certifi/cacert.pem",
		"/srv/app/build/image" + cacertsIn,
		"/srv/chroot/usr" + certifiIn,
		"/opt/conda/pkgs/openjdk-21/lib/jvm" + cacertsIn,
		"/root/.cache/uv/archive-v0/x/certifi/cacert.pem",
		"/root/.local/share/containers/storage/overlay/x/diff/opt/jdk" + cacertsIn,
	}
	for _, store := range stores {
		r.addStore(store)
	}
	r.install()

	// The watcher meets stores that the search would not reach.
	inside, err := openRoot(r.top)
	require.NoError(t, err)
	defer inside.close()
	in, err := load(inside)
	require.NoError(t, err)
	for _, store := range stores {
		if storeIn(path.Dir(store)) != "" {
			require.NoError(t, in.addToRuntime(store))
		}
		assert.NotContains(t, r.holders(r.ca), store)
	}
}

func TestAHardLinkedCacheKeepsItsContent(t *testing.T) {
	r := fullRoot(t)
	before := r.read(venvStore)
	require.NoError(t, os.Link(r.top+venvStore, r.top+"/cached"))
	r.install()
	assert.Contains(t, r.read(venvStore), r.ca)
	assert.Equal(t, before, r.read("/cached"))
}

func TestRemoveReachesCopiesOfARuntime(t *testing.T) {
	r := fullRoot(t)
	r.install()
	r.write(files{"/app/build/jre" + cacertsIn: r.read("/opt/jdk" + cacertsIn)})
	r.remove()
	assert.Empty(t, r.holders(r.ca))
}

func TestTheSearchIsBoundedAndGoesShallowFirst(t *testing.T) {
	r := newRoot(t, nil)
	for i := range 50 {
		require.NoError(t, os.MkdirAll(fmt.Sprintf("%s/data/a/b/%d", r.top, i), 0o755))
	}
	r.addStore("/opt/jdk" + cacertsIn)
	r.addStore("/opt/a/b/c/jdk" + cacertsIn)
	inside, err := openRoot(r.top)
	require.NoError(t, err)
	defer inside.close()
	assert.Equal(t, []string{"/opt/jdk" + cacertsIn}, inside.search(50))
	assert.Len(t, inside.search(maxFolders), 2)
}
