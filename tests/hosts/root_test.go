//go:build emulate

package hosts

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// An upgrade puts another default root at the same path. In the first release's, each
// command was a link to "bb".
func TestSandboxesOutliveTheirDefaultRoot(t *testing.T) {
	got := newMachine(t).boot("", `
		export BULKHEAD_ASSETS=/scratch/assets
		mkdir $BULKHEAD_ASSETS
		programs_of() { find "$1/lib/bulkhead" -type f ! -name root.erofs -exec ln -sft $BULKHEAD_ASSETS {} +; }
		root_of() { cp --remove-destination "$1/lib/bulkhead/root.erofs" $BULKHEAD_ASSETS; }
		marked() {
			id=$($1 create --memory 128M)
			$1 exec $id -- sh -c "echo $2 >/etc/os-release; sync"
			echo $id
		}
		show() { new exec $1 -- sh -c 'echo $(cat /etc/os-release) $(readlink /bin/true)'; }

		programs_of "$BULKHEAD_RELEASED"
		root_of "$BULKHEAD_RELEASED"
		serve "$BULKHEAD_RELEASED"
		stored=$(marked old stored)
		old suspend $stored
		stop

		programs_of "$BULKHEAD_BUILT"
		serve "$BULKHEAD_BUILT"
		live=$(marked new live)
		root_of "$BULKHEAD_BUILT"

		new resume $stored
		show $stored
		new suspend $stored
		new restart $stored
		show $stored
		show $live
		new restart $live
		show $live
		stop`)
	assert.Equal(t, []string{"stored bb", "stored bb", "live bb", "live ../lib/busybox"}, got)
}
