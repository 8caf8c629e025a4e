//go:build emulate

package hosts

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// The hosts file stands for a program that has kept an answer. The policy refuses a GET, so the
// gateway answers by itself, and only if it knows which name the address stands for.
func TestAddressesThatTheFirstReleaseGaveOutStillWork(t *testing.T) {
	assert.Equal(t, []string{"1", "1", "1", "1", "1", "1"}, newMachine(t).boot("", `
		ask() { $1 exec $2 -- wget -O /dev/null http://$3.example.com/ 2>&1 | grep -c 403; }
		serve "$BULKHEAD_RELEASED"
		live=$(old create --memory 128M --allow '*.example.com methods=POST')
		ask old $live kept
		old exec $live -- sh -c 'echo 198.18.0.1 kept.example.com >>/etc/hosts'
		ask old $live kept
		old snapshot create $live first >/dev/null
		suspended=$(old fork $live)
		old suspend $suspended
		stop

		serve "$BULKHEAD_BUILT"
		new resume $suspended
		for box in $live $suspended $(new create --from first); do ask new $box kept; done
		ask new $live fresh
		stop`))
}
