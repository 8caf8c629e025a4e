//go:build emulate

package fleet

import (
	"net"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/testkit/manual"
	"github.com/bulkhead-vm/bulkhead/internal/testkit/s3test"
)

// manual runs the commands of fleet.md. The first install the chart again, in a namespace whose pods never
// start. The rest are for the fleet that is running.
func (f *trial) manual(t *testing.T) {
	forwarded, err := net.Listen("tcp", "127.0.0.1:3000")
	require.NoError(t, err)
	defer forwarded.Close()
	go s3test.Server{Address: f.ready("router")[0].address + ":3000"}.Relay(forwarded)
	repository, err := filepath.Abs("../..")
	require.NoError(t, err)
	blocks := manual.Blocks(t, repository+"/docs/fleet.md", "sh")
	f.write("bucket.env", "AWS_ACCESS_KEY_ID=a\n")
	out := f.run("bash", "-ec", `
		cd `+quote(f.dir)+`; ln -s `+quote(repository)+`/{deploy,out} .
		PATH=$PWD/out/bin:$PWD/out/tools/kubernetes/bin:$PATH
		make() { :; }
		skopeo() { command skopeo "$1" "$2" dir:pushed; }
		kubectl() { [ "$1" = port-forward ] || command kubectl -n $space "$@"; }
		helm() { command helm -n $space "$@"; }
		bulkhead() { if [ "$1" = create ]; then command bulkhead "$@" --from small; else command bulkhead "$@"; fi; }
		space=manual; kubectl create namespace $space
		`+blocks[0]+"space=default\n"+blocks[1]+strings.Join(blocks[3:], "")+blocks[2]) // the upgrade is last, since it replaces the router
	require.Contains(t, out, "Linux")
}
